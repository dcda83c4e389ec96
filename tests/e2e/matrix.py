"""Test matrices: a few cases in each run, and every combination with --full."""

import itertools

import pytest


def covering(strength, axes, quick_only=False):
    """Parametrises a test over the product of the axes. The cases that a greedy cover of all sets
    of `strength` values does not need are marked `full`, or left out."""
    cases = list(itertools.product(*axes.values()))

    def sets(case):
        return set(itertools.combinations(enumerate(case), strength))

    uncovered = set().union(*map(sets, cases))
    quick = set()
    while uncovered:
        best = max(cases, key=lambda case: len(sets(case) & uncovered))
        quick.add(best)
        uncovered -= sets(best)
    return pytest.mark.parametrize(
        list(axes),
        [
            pytest.param(
                *case,
                id="-".join(f"{name}={value}" for name, value in zip(axes, case, strict=True)),
                marks=[] if case in quick else [pytest.mark.full],
            )
            for case in cases
            if case in quick or not quick_only
        ],
    )


def pairwise(quick_only=False, **axes):
    return covering(2, axes, quick_only)


def each_value(**axes):
    """Runs each value of each axis once: for slow tests, and where another test has the pairs."""
    return covering(1, axes)


def quick_ones_of(values, quick):
    """The values for `parametrize`, with those that are not in `quick` marked `full`."""
    return [
        pytest.param(value, marks=[pytest.mark.full] * (value not in quick)) for value in values
    ]
