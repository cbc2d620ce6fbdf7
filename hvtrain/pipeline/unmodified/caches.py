"""A transformers model makes no key-value cache in a pipeline, unless its inputs ask for one.

A cache would carry every earlier layer's keys and values across each cut. It is off in the other
layouts too, because a model that has one lets the documents of a packed batch see each other.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


def configs_of(model: nn.Module) -> list[Any]:
    """The configurations in the model that have a `use_cache` setting."""
    configs = (vars(module).get("config") for module in model.modules())
    distinct = {id(config): config for config in configs if hasattr(config, "use_cache")}
    return list(distinct.values())


@contextmanager
def caches_off(configs: list[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for config in configs:
            if config.use_cache is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False
        yield
