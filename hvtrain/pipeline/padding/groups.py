"""Share out examples of different lengths, so that all micro-batches have about equal work."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence

Groups = list[list[int]]  # the examples of each micro-batch


def by_length(lengths: Sequence[int], count: int) -> Groups:
    """Examples of like length together. A group costs its rows times its longest one."""
    order = sorted(range(len(lengths)), key=lambda example: -lengths[example])

    def within(most: int) -> Groups:
        groups = []
        start = 0
        while start < len(order):
            rows = max(1, most // lengths[order[start]])
            groups.append(order[start : start + rows])
            start += rows
        return groups

    costs = range(len(lengths) * max(lengths) + 1)
    groups = within(bisect_left(costs, True, key=lambda most: len(within(most)) <= count))
    while len(groups) < count:
        divisible = (number for number, group in enumerate(groups) if len(group) > 1)
        number = max(divisible, key=lambda n: len(groups[n]) * lengths[groups[n][0]])
        half = len(groups[number]) // 2
        groups[number : number + 1] = groups[number][:half], groups[number][half:]
    return [sorted(group) for group in groups]


def by_total(lengths: Sequence[int], count: int) -> Groups:
    """From the longest example down, each joins the group that has the fewest tokens."""
    groups: Groups = [[] for _ in range(count)]
    totals = [(0, number) for number in range(count)]
    for example in sorted(range(len(lengths)), key=lambda example: -lengths[example]):
        total, number = totals[0]
        groups[number].append(example)
        heapq.heapreplace(totals, (total + lengths[example], number))
    return [sorted(group) for group in groups]
