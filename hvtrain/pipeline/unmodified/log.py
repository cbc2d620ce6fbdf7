"""Each torch call of one forward pass and what it returned, so that a later stage need not compute.

Tensors are numbered in the order in which they appear. The reader gets one on the meta device for
each, with the right shape and type. Other values, such as sizes and items, come as they are. A
call is answered only if the log has it with the same operands.
"""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from hvtrain.errors import InputError
from hvtrain.internals import python_references
from hvtrain.pipeline.unmodified.calls import Call, Operands, checksum
from hvtrain.pipeline.unmodified.entries import CONSTANT, Cue, Entry, Made, Nest, Observed
from hvtrain.pipeline.unmodified.reordering import MismatchError, Reordering
from hvtrain.tree import ATOMS, flatten, unflatten

_VALUES = (Cue, complex, torch.device, torch.layout, torch.memory_format, np.generic)
_END = Entry(Call("the next stage"), None)


class Log:
    """`weights` are the model's parameters and buffers as this stage sees them, by name."""

    def __init__(self, entries: list[Entry], count: int, weights: dict[str, Tensor]) -> None:
        self.entries = list(entries)
        self.count = count
        self._weights = weights
        # Sorted, so that a tied weight goes by the same one of its names on every rank.
        self.weight_names = {id(weights[name]): name for name in sorted(weights)}
        # For writing.
        self._numbered: dict[int, tuple[int, weakref.ref[Tensor]]] = {}  # by id
        self._constants: set[int] = set()  # every stage has its own, so they are not sent
        # For reading.
        self._read = 0
        self._placeholders: dict[int, Tensor] = {}
        self._known: dict[int, int] = {}  # the number of each placeholder, by id
        self._constants_read: dict[int, tuple[int, Tensor]] = {}  # by id, which the tensor keeps
        self._reordering: Reordering | None = None
        self.on_host: set[int] = set()  # the ids of placeholders for tensors on the CPU
        self.compares_settings = True

    def call_to_write(self, name: str, operands: Operands) -> Call:
        numbers = tuple(map(self._written_operand, operands.tensors))
        return Call(name, numbers, tuple(operands.settings))

    def write(self, call: Call, result: Any) -> None:
        self.entries.append(Entry(call, self.describe(result)))

    def describe(self, result: Any) -> Any:
        if type(result) in ATOMS or isinstance(result, _VALUES):
            return result
        if isinstance(result, Tensor):
            return Nest([self._describe_tensor(result)], None)
        if isinstance(result, tuple | list | dict):
            tensors, structure = flatten(result)
            return Nest([self._describe_tensor(tensor) for tensor in tensors], structure)
        if isinstance(result, RemovableHandle):
            return Cue.HANDLE
        if isinstance(result, np.ndarray):
            return result.copy()
        return repr(type(result))  # such as a `grad_fn`, of which only the presence matters

    def rewind(self, entries: int, count: int) -> None:
        """Forget what was written since the log had these many entries and tensors."""
        if self.count > count:
            self._numbered = {i: found for i, found in self._numbered.items() if found[0] < count}
            self._constants = {number for number in self._constants if number < count}
        del self.entries[entries:]
        self.count = count

    def number_of(self, tensor: Tensor) -> int | None:
        number, reference = self._numbered.get(id(tensor), (None, None))
        if reference is None or reference() is not tensor:
            return None
        return number

    def live(self) -> Iterator[tuple[int, Any]]:
        """The numbered tensors that Python still refers to, in order."""
        for number, reference in sorted(self._numbered.values(), key=lambda found: found[0]):
            if number not in self._constants and python_references(reference):
                yield number, reference()

    def call_to_read(self, name: str, operands: Operands) -> Call:
        numbers = tuple(map(self._read_operand, operands.tensors))
        return Call(name, numbers, tuple(operands.settings))

    def read(self, call: Call, on_meta: Callable[[], Tensor] | None = None) -> Any:
        """What the call returned. `on_meta` makes it, for a partial sum that the log lacks."""
        result = self._find(call, on_meta)
        if result is Cue.CUT:
            self._constants_read = {}  # the next writer has numbered its own
        return self._restore(result)

    def pass_over(self, block: Observed) -> Any:
        """The result of a block whose calls are not to be made. Cue.RUN if they must be."""
        if self._reordering is not None:
            return Cue.RUN
        self._read = block.end
        return self._restore(block.result)

    @property
    def has_unread(self) -> bool:
        if self._reordering is not None:
            return not self._reordering.has_ended
        return self._read < len(self.entries)

    def fill_in(self, values: dict[int, Tensor]) -> dict[int, Tensor]:
        """Turn placeholders into these values, wherever Python holds them. Returns them."""
        placeholders = self._placeholders
        if self._reordering is not None:
            try:
                numbers = self._reordering.writers_numbers()
            except MismatchError as error:
                raise _another_path(str(error)) from None
            placeholders = {numbers[n]: held for n, held in placeholders.items() if n in numbers}
        self._placeholders = {}
        self._known = {}
        self.on_host = set()
        filled = {number: placeholders[number] for number in values if number in placeholders}
        for number, placeholder in filled.items():
            values[number].__dict__.update(placeholder.__dict__)
            torch.utils.swap_tensors(placeholder, values[number])
            self._numbered[id(placeholder)] = number, weakref.ref(placeholder)
        return filled

    def _written_operand(self, tensor: Tensor) -> int | str:
        if name := self.weight_names.get(id(tensor)):
            return name
        number = self.number_of(tensor)
        if number is None:
            made = self._describe_tensor(tensor)
            assert isinstance(made, Made)
            number = made.number
            self._constants.add(number)
            self.entries.append(Entry(Call(CONSTANT, (), (checksum(tensor),)), Nest([made], None)))
        return number

    def _describe_tensor(self, tensor: Tensor) -> Made | str:
        if name := self.weight_names.get(id(tensor)):
            return name
        number = self.number_of(tensor)
        if number is None:
            number = self.count
            self.count += 1
            self._numbered[id(tensor)] = number, weakref.ref(tensor)
        self._constants.discard(number)  # the reader will get a placeholder for it
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Made(number, shape, tensor.dtype, tensor.is_cpu)

    def _read_operand(self, tensor: Tensor) -> int | str:
        if id(tensor) in self._known:
            return self._known[id(tensor)]
        if name := self.weight_names.get(id(tensor)):
            return name
        if id(tensor) not in self._constants_read:
            [made] = self._find(self._constant_like(tensor)).tensors
            self._constants_read[id(tensor)] = made.number, tensor
        return self._constants_read[id(tensor)][0]

    def _constant_like(self, tensor: Tensor) -> Call:
        """Where either stage cannot read the tensor, it is taken for the log's next constant."""
        call = Call(CONSTANT, (), (checksum(tensor),))
        if self._reordering is None:
            upcoming = self._next().call
        else:
            upcoming = self._reordering.upcoming(CONSTANT) or call
        is_unknown = None in call.settings or None in upcoming.settings
        if upcoming.name == CONSTANT and is_unknown:
            return upcoming
        return call

    def _next(self) -> Entry:
        if self._read < len(self.entries):
            return self.entries[self._read]
        return _END

    def _find(self, call: Call, on_meta: Callable[[], Tensor] | None = None) -> Any:
        if self._reordering is None:
            written, result = self._next()
            if written == call or self._differs_harmlessly(call, written):
                self._read += 1
                return result
            self._reordering = Reordering(self.entries, self._read, self.count)
        try:
            return self._reordering.find(call, on_meta)
        except MismatchError as error:
            raise _another_path(str(error)) from None

    def _differs_harmlessly(self, call: Call, written: Call) -> bool:
        if self.compares_settings or (call.name, call.operands) != (written.name, written.operands):
            return False
        return all(entry.call != call for entry in self.entries[self._read :])

    def _restore(self, result: Any) -> Any:
        if isinstance(result, Nest):
            tensors = [self._placeholder(made) for made in result.tensors]
            if result.structure is None:
                return tensors[0]
            return unflatten(tensors, result.structure)
        if isinstance(result, np.ndarray):
            return result.copy()  # forward() may edit it, on each stage anew
        if result is Cue.HANDLE:
            return RemovableHandle(OrderedDict())
        return result

    def _placeholder(self, made: Made | str) -> Tensor:
        if isinstance(made, str):
            return self._weights[made]
        if made.number not in self._placeholders:
            placeholder = torch.empty(made.shape, dtype=made.dtype, device="meta")
            self._placeholders[made.number] = placeholder
            self._known[id(placeholder)] = made.number
            if made.on_host:
                self.on_host.add(id(placeholder))
        return self._placeholders[made.number]


def _another_path(difference: str) -> InputError:
    return InputError(
        f"forward() took another path than on the stage before: {difference}. It must depend only "
        "on its inputs, its weights and the global random generators, and not on a counter or a "
        "generator of its own. If it loops over a set, loop over sorted(...) of it. If it sets "
        "something up on its first call, call it once on every rank before making the Pipeline. "
        "Or keep all stages in one rank under schedule='1f1b', which has no such limit."
    )
