"""A few examples of a data set, by which to tell whether two data sets are the same."""

from collections.abc import Mapping, Sequence
from typing import Any

from hvtrain.data.fetching import Fetcher, Request
from hvtrain.randomness import Seeds
from hvtrain.trace.checksum import batch_checksum


def sample_checksum(dataset: Any, keys: Sequence[Any], options: dict[str, Any]) -> int | None:
    """None if the examples differ each time that they are read. `options` are `DataLoader`'s."""
    # In a worker, if the data set is meant for them: it may open a file that must not be forked.
    probing = {"collate_fn": batch_checksum, "num_workers": min(1, options.get("num_workers", 0))}
    probing["worker_init_fn"] = options.get("worker_init_fn")
    probing["multiprocessing_context"] = options.get("multiprocessing_context")
    share = Request(list(keys), epoch=0, seeds=Seeds.derived(0), position=0, note=None)
    (first, _), (second, _) = Fetcher(dataset, probing).fetch([share, share])
    return first if first == second else None


def spread_indices(length: int) -> list[int]:
    if length == 0:
        return []
    return [length * part // 4 for part in range(4)] + [length - 1]


def first_change(then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Between two descriptions of data, in which None stands for what is unknown."""
    for name, value in now.items():
        earlier = then.get(name)
        if earlier is not None and value is not None and earlier != value:
            return f"{name} was {earlier}, and is now {value}"
    return None
