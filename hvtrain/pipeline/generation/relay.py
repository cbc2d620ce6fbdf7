"""One rank at a time writes down what its torch calls return, and the others read that.

All ranks take part in every exchange, and a rank that fails says so in its next one. So whatever
happens on one rank, none is left waiting.
"""

import struct
import zlib
from collections import deque
from enum import IntEnum
from typing import Any, NoReturn

import torch

from hvtrain.comm.group import Group
from hvtrain.control.exceptions import headline, is_out_of_memory
from hvtrain.errors import InputError, TrainingFault, shared
from hvtrain.pipeline.channels.plain import Reader, Writer, dump, load
from hvtrain.report import make_report

_HEADER = struct.Struct("<BqI")  # a rank's state, and its message's length and checksum


class _State(IntEnum):
    WRITES = 0
    READS = 1
    FINISHED = 2
    FAILED = 3


def _refusal(reason: str) -> InputError:
    return InputError(
        f"This model cannot generate across ranks: {reason}. Call pipe.save_pretrained(folder), "
        "and generate with the model that transformers' from_pretrained(folder) gives."
    )


class Relay:
    def __init__(self, group: Group, step: int) -> None:
        self._group = group
        self._step = step
        self._writer = Writer()
        self._unsent: list[Any] = []
        self._reader = Reader(b"")
        self._unread: deque[Any] = deque()
        # The model may catch or wrap either of these, so they are raised again.
        self._refusal: InputError | None = None
        self._error: Exception | None = None  # which all ranks know of

    def write(self, name: str, digest: str, result: Any) -> None:
        self._unsent.append([name, digest, self._writer.write(result)])

    def read(self, name: str, digest: str) -> Any:
        """The result of another rank's next call, which must be the one that is described."""
        self.flush()
        if not self._unread:
            entries, blobs = load(self._exchange(_State.READS))
            self._unread = deque(entries)
            self._reader = Reader(blobs)
        written, written_digest, result = self._unread.popleft()
        if (written, written_digest) != (name, digest):
            self.refuse(f"one rank's call of {name} does not match another's of {written}")
        return self._reader.read(result)

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or _refusal(reason)
        raise self._refusal

    def finish(self, error: Exception | None) -> None:
        """Every rank's last call. If any rank has failed, it raises on all."""
        self.flush()  # the others may be on their way to the same error
        error = self._refusal or error
        if error is None and self._unread:
            error = _refusal("one rank has made calls that another has not")
        if error is None:
            self._exchange(_State.FINISHED)
        else:
            self._exchange(_State.FAILED, error=error)

    def flush(self) -> None:
        """Send what has been written, if anything."""
        if self._unsent:
            message = dump(self._unsent, b"".join(self._writer.blobs))
            self._unsent = []
            self._writer = Writer()
            self._exchange(_State.WRITES, message)

    def _exchange(
        self, state: _State, message: bytes = b"", error: Exception | None = None
    ) -> memoryview:
        """Returns the message of the rank that writes."""
        if self._error is not None:
            raise self._error
        group = self._group
        # All must learn who writes and how much, or that one has failed.
        own = _HEADER.pack(state, len(message), zlib.crc32(message))
        headers = [_HEADER.unpack(row) for row in group.gather_bytes(own, "generate", agreed=True)]
        states = [header[0] for header in headers]
        if _State.FAILED in states:
            self._raise(self._shared_error(error))
        if set(states) == {_State.FINISHED}:
            return memoryview(b"")
        if states.count(_State.WRITES) != 1 or _State.FINISHED in states:
            self._raise(_refusal("the ranks have taken different paths through its code"))
        writer = states.index(_State.WRITES)
        _, size, checksum = headers[writer]
        data = bytearray(message or size)
        group.broadcast([torch.frombuffer(data, dtype=torch.uint8)], group.ranks[writer])
        if zlib.crc32(data) != checksum:
            raise TrainingFault(self._damage_report(group.ranks[writer]))
        return memoryview(data)

    def _shared_error(self, own: Exception | None) -> Exception:
        account = None
        if own is not None:
            kind = type(own).__name__
            if is_out_of_memory(own):
                kind = torch.OutOfMemoryError.__name__
            account = [kind, headline(own)]
        # Only a rank that failed knows why.
        accounts = self._group.gather(account)
        if own is not None:
            return own
        rank, (kind, text) = next(p for p in zip(self._group.ranks, accounts, strict=True) if p[1])
        if kind == InputError.__name__:
            return InputError(text)
        text = f"Rank {rank} failed in generate: {kind}: {text}"
        if kind == torch.OutOfMemoryError.__name__:
            return torch.OutOfMemoryError(text)
        return RuntimeError(text)

    def _damage_report(self, sender: int) -> dict[str, Any]:
        receiver = self._group.ranks[self._group.place]
        return make_report(
            "transfer-corrupt",
            f"in generate, a message changed on its way from rank {sender} to rank {receiver}.",
            "Run `hvtrain doctor` under the launcher.",
            step=self._step,
            ranks=[sender, receiver],
        )

    def _raise(self, error: Exception) -> NoReturn:
        self._error = shared(error)
        raise self._error
