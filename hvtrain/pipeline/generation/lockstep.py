"""A torch-function mode under which all ranks run the same Python, and one makes each call."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.bits import DTYPE_NAMES, DTYPES, address_of
from hvtrain.internals import no_function_modes, version_of
from hvtrain.pipeline.generation.relay import Relay
from hvtrain.pipeline.generation.residence import Residence, Residences
from hvtrain.pipeline.unmodified.calls import Operands, edited_by, name_of
from hvtrain.pipeline.unmodified.relocation import DEVICE, METADATA
from hvtrain.tree import flatten, map_tensors, unflatten

_TENSOR: Any = Tensor
_KNOWN_TO_PLACEHOLDERS = METADATA - {_TENSOR.is_cuda.__get__, _TENSOR.requires_grad.__get__}
# Every rank looks up a table this small for itself. T5's gives a bias as long as the text.
_SMALL_TABLE = 2**12  # elements


class Lockstep(TorchFunctionMode):
    """`here` is this rank's number within its replica."""

    def __init__(
        self, residences: Residences, relay: Relay, here: int, device: torch.device
    ) -> None:
        super().__init__()
        self._residences = residences
        self._relay = relay
        self._here = here
        self._device = device
        self._writer = 0
        self.logits: Tensor | None = None  # every rank gets what is taken from these

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _KNOWN_TO_PLACEHOLDERS:
            return func(*args, **kwargs)
        if func == DEVICE:
            residence = self._residences.of(args[0])
            if residence is None:
                return func(*args)
            return self._device_of(residence)
        if func is nn.functional.embedding and args[1].numel() <= _SMALL_TABLE:
            args = args[0], self.everywhere(args[1])
        result = self._call(name_of(func), func, args, kwargs)
        if args and args[0] is self.logits:
            result = map_tensors(self.everywhere, result)
            self._relay.flush()  # so that no rank falls more than a token behind
        return result

    def call_as_one(self, module: nn.Module, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """For a module that only its own rank can run, as a quantised one is."""
        with no_function_modes():
            weights = list(module.parameters())
            return self._call(type(module).__name__, forward, args, kwargs, weights)

    def everywhere(self, tensor: Tensor) -> Tensor:
        """Its values, on every rank."""
        residence = self._residences.of(tensor)
        if residence is None:
            return tensor
        if not self._residences.has_copy(residence):
            self._writer = residence.ranks[0]
            if self._writer == self._here:
                values = tensor.detach().to("cpu", copy=True)
                self._relay.write("a transfer", _digest([], [tensor]), values)
            else:
                values = self._relay.read("a transfer", _digest([], [tensor]))
            self._residences.note_copy(residence, values.to(self._device_of(residence)))
        assert residence.copy is not None
        return residence.copy

    def _call(
        self,
        name: str,
        func: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        weights: Sequence[Tensor] = (),
    ) -> Any:
        residences = self._residences
        operands = Operands(name, args, kwargs)
        tensors = operands.tensors
        resident = [(t, found) for t in (*tensors, *weights) if (found := residences.of(t))]
        if not resident:
            return func(*args, **kwargs)
        edited = edited_by(name, args, kwargs)
        rank = residences.cheapest_rank(resident, edited, self._writer)
        copies = {id(t): self.everywhere(t) for t, found in resident if rank not in found.ranks}
        self._writer = rank
        digest = _digest(operands.settings, tensors)
        if rank == self._here:
            made, structure = self._compute(name, func, (args, kwargs), tensors, copies)
            descriptions = [_describe(tensor) for tensor in made]
            self._relay.write(name, digest, (descriptions, structure))
        else:
            descriptions, structure = self._relay.read(name, digest)
            made = [_placeholder(description) for description in descriptions]
        for tensor in edited:
            residences.note_edit(tensor, rank)
        is_weight = len(resident) == len(tensors) and all(found.is_weight for _, found in resident)
        for index, description in enumerate(descriptions):
            if isinstance(description, int):
                made[index] = tensors[description]
            else:
                residences.add(made[index], Residence((rank,), is_weight, on_host=description[2]))
        return unflatten(made, structure)

    def _compute(
        self,
        name: str,
        func: Callable[..., Any],
        arguments: tuple[Any, dict[str, Any]],
        tensors: list[Tensor],
        copies: dict[int, Tensor],
    ) -> tuple[list[Any], Any]:
        """The flattened result, with its number in place of each operand that is returned."""
        given = [copies.get(id(tensor), tensor) for tensor in tensors]
        if any(tensor.is_meta for tensor in given):
            self._relay.refuse(f"{name} is given the result of TorchScript or an extension")
        args, kwargs = arguments
        if copies:
            args, kwargs = map_tensors(lambda tensor: copies.get(id(tensor), tensor), arguments)
        # Other ranks have these too, and must know if one is edited or gets a view.
        borrowed = [
            value
            for tensor, value in zip(tensors, given, strict=True)
            if id(tensor) in copies or self._residences.of(tensor) is None
        ]
        edited = [id(tensor) for tensor in edited_by(name, *arguments)]
        versions = [(value, version_of(value)) for value in borrowed if id(value) not in edited]
        results, structure = flatten(func(*args, **kwargs))
        if any(version_of(value) != version for value, version in versions):
            self._relay.refuse(f"{name} edits a tensor that other ranks have too")
        numbers = {id(value): number for number, value in enumerate(given)}
        addresses = {address_of(value) for value in borrowed}
        made: list[Any] = []
        for result in results:
            if id(result) in numbers:
                made.append(numbers[id(result)])
            elif addresses and address_of(result) in addresses:
                made.append(result.clone())
            else:
                made.append(result)
        return made, structure

    def _device_of(self, residence: Residence) -> torch.device:
        if residence.on_host:
            return torch.device("cpu")
        return self._device


def _digest(settings: list[Any], tensors: list[Tensor]) -> str:
    text = repr((settings, [tensor.shape for tensor in tensors]))
    return f"{zlib.crc32(text.encode()):08x}"


def _describe(made: Tensor | int) -> Any:
    if isinstance(made, int):
        return made
    return [list(made.shape), DTYPE_NAMES[made.dtype], made.is_cpu]


def _placeholder(description: Any) -> Any:
    if isinstance(description, int):
        return description
    shape, dtype, _ = description
    return torch.empty(shape, dtype=DTYPES[dtype], device="meta")
