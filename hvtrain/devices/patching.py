"""Wrap a function for the length of a block, where PyTorch offers no hook."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def intercepted(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Calls to a class's or a module's function become `handler(original, ...)`."""
    original = getattr(owner, name)
    own = vars(owner).get(name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        if own is None:
            delattr(owner, name)  # it was inherited
        else:
            setattr(owner, name, own)
