"""Test matrices: every pair of values in each run, and every combination with --full."""

import itertools

import pytest


def pairwise(**axes):
    """Parametrises a test over the product of the axes. The cases that a greedy cover of all pairs
    does not need are marked `full`."""
    cases = list(itertools.product(*axes.values()))

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    uncovered = set().union(*map(pairs, cases))
    quick = set()
    while uncovered:
        best = max(cases, key=lambda case: len(pairs(case) & uncovered))
        quick.add(best)
        uncovered -= pairs(best)
    return pytest.mark.parametrize(
        list(axes),
        [
            pytest.param(
                *case,
                id="-".join(f"{name}={value}" for name, value in zip(axes, case, strict=True)),
                marks=[] if case in quick else [pytest.mark.full],
            )
            for case in cases
        ],
    )
