"""A rank's position, in memory that other ranks of its host can read when it cannot speak."""

import mmap
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

_LAYOUT = struct.Struct("<3q40p")
_NONE = -1


class Board:
    def __init__(self) -> None:
        self._memory: Any = bytearray(_LAYOUT.size)

    def share(self) -> str | None:
        """Returns where another process finds it, if this system allows that."""
        with suppress(AttributeError, OSError):
            descriptor = os.memfd_create("hvtrain-position")
            os.write(descriptor, self._memory)
            self._memory = mmap.mmap(descriptor, _LAYOUT.size)
            return f"/proc/{os.getpid()}/fd/{descriptor}"
        return None

    def follow(self, path: str) -> None:
        """Show another process's board from now on, even after its death."""
        with suppress(OSError), Path(path).open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), _LAYOUT.size, access=mmap.ACCESS_READ)

    def write(self, step: int, phase: str, stage: int | None, microbatch: int | None) -> None:
        if stage is None:
            stage = _NONE
        if microbatch is None:
            microbatch = _NONE
        _LAYOUT.pack_into(self._memory, 0, step, stage, microbatch, phase.encode())

    def read(self) -> dict[str, Any]:
        """Empty if nothing has been written."""
        step, stage, microbatch, phase = _LAYOUT.unpack_from(self._memory)
        if not phase:
            return {}
        found = {"step": step, "stage": stage, "microbatch": microbatch}
        for key, number in found.items():
            if number == _NONE:
                found[key] = None
        return found | {"phase": phase.decode(errors="replace")}
