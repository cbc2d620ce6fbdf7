"""UNITER on hvtrain. docs/uniter.md describes the commands and the database writers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvtrain.uniter.data.image_db import RegionRule
    from hvtrain.uniter.data.text_db import Vocabulary
    from hvtrain.uniter.data.writers import write_image_db, write_text_db

__all__ = ["RegionRule", "Vocabulary", "write_image_db", "write_text_db"]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without the `uniter` extra."""
    if name not in __all__:
        raise AttributeError(f"module 'hvtrain.uniter' has no attribute {name!r}")
    from hvtrain.uniter.data import writers

    return getattr(writers, name)
