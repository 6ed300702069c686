import random
from itertools import pairwise

import pytest

from dotgrad.structure import alignment
from dotgrad.structure.alignment import common_subsequence


def longest_by_table(first, second):
    row = [0] * (len(second) + 1)
    for token in first:
        above, row = row, [0]
        for j, other in enumerate(second):
            row.append(above[j] + 1 if token == other else max(above[j + 1], row[j]))
    return row[-1]


def length_of(found, first, second):
    pairs = [(i, j) for i, j in enumerate(found.partners) if j >= 0]
    assert all(first[i] == second[j] for i, j in pairs)
    assert all(earlier[1] < later[1] for earlier, later in pairwise(pairs))
    return len(pairs)


@pytest.mark.parametrize("window", [8, alignment.WINDOW])
def test_an_exact_alignment_is_a_longest_one(window, monkeypatch):
    monkeypatch.setattr(alignment, "WINDOW", window)
    rng, verdicts = random.Random(0), set()
    for _ in range(400):
        first, second = (rng.choices("abcd", k=rng.randrange(40)) for _ in range(2))
        found = common_subsequence(first, second)
        length = length_of(found, first, second)
        assert length == longest_by_table(first, second) or not found.exact
        verdicts.add(found.exact)
    assert verdicts == ({True, False} if window == 8 else {True})


def test_edits_that_lie_windows_apart_are_found(monkeypatch):
    monkeypatch.setattr(alignment, "WINDOW", 64)
    first = list("abcdefg" * 200)
    second = [*first[:100], "x", *first[100:700], "b", "b", *first[700:1300], *first[1301:]]
    assert length_of(common_subsequence(first, second), first, second) == len(first) - 1
