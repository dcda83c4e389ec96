"""Test matrices: a few cases in each run, and every combination with --full."""

import itertools

import gpus
import pytest


def sets_in(case, strength):
    return set(itertools.combinations(enumerate(case), strength))


def greedy_cover(cases, strength, share=1):
    """Few cases that have every value, and that share of all the sets of `strength` values."""
    sets = {case: sets_in(case, strength) for case in cases}
    uncovered = set().union(*sets.values())
    unused = set().union(*(sets_in(case, 1) for case in cases))
    allowed = (1 - share) * len(uncovered)
    chosen = []
    while unused or len(uncovered) > allowed:
        best = max(cases, key=lambda c: (len(sets[c] & uncovered), len(sets_in(c, 1) & unused)))
        chosen.append(best)
        uncovered -= sets[best]
        unused -= sets_in(best, 1)
    return chosen


def covering(axes, strength, share=1, cover_only=False):
    """Parametrises a test over all combinations of the axes, and marks `full` those that the greedy
    cover does not need. With `cover_only`, even --full runs no more than a complete cover. A case
    with the value "gpus" needs the simulator."""
    cases = list(itertools.product(*axes.values()))
    quick = greedy_cover(cases, strength, share)
    return pytest.mark.parametrize(
        list(axes),
        [
            pytest.param(
                *case,
                id="-".join(f"{name}={value}" for name, value in zip(axes, case, strict=True)),
                marks=[pytest.mark.full] * (case not in quick) + [gpus.needed] * ("gpus" in case),
            )
            for case in (greedy_cover(cases, strength) if cover_only else cases)
        ],
    )


def pairwise(**axes):
    """Runs every pair of values of two axes."""
    return covering(axes, 2)


def most_pairs(cover_only=False, **axes):
    """Runs every value and two thirds of the pairs, in about half of `pairwise`'s cases."""
    return covering(axes, 2, 2 / 3, cover_only)


def each_value(**axes):
    """Runs each value of each axis once: for slow tests, and where another test has the pairs."""
    return covering(axes, 1)


def quick_ones_of(values, quick):
    """The values for `parametrize`, with those that are not in `quick` marked `full`."""
    return [
        pytest.param(value, marks=[pytest.mark.full] * (value not in quick)) for value in values
    ]
