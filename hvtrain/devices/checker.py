"""The race checker: runs every PyTorch operation as if on its simulated device's current stream."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from hvtrain.devices.memory import allocate, allocation_of
from hvtrain.devices.streams import Host, StreamRaceError, barrier
from hvtrain.internals import (
    BLOCKING_OPERATORS,
    LIST_OPERATOR_PREFIXES,
    TorchDispatchMode,
    no_function_modes,
    schema_of,
)

Operands = list[tuple[Tensor, bool]]  # each tensor, and whether the operation writes it
_SEQUENCES = list | tuple


class _Operator(NamedTuple):
    """What is the same for each call of it, and too slow to work out each time."""

    name: str
    arguments: list[str]
    written: set[str]
    takes_lists: bool


class RaceChecker(TorchDispatchMode):
    """`cost` gives an operation's virtual seconds. `strict` refuses host operands, as CUDA does."""

    active: ClassVar["RaceChecker | None"] = None
    current_devices: ClassVar[list[Any]] = []

    def __init__(self, cost: Callable[[str], float] | None, strict: bool) -> None:
        super().__init__()
        self.host_reads: list[str] = []  # the device of each read that blocked the host
        self._cost = cost
        self._strict = strict

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with no_function_modes():  # which would take the checker's calls for the model's
            result = func(*args, **kwargs)
            if operator := _describe(func):
                self._follow(operator, args, kwargs, result)
            return result

    def _follow(self, operator: _Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        arguments = [*zip(operator.arguments, args, strict=False), *kwargs.items()]
        if operator.takes_lists:
            # An optimizer makes its counters on "cpu", which names no one simulated device.
            arguments = [(key, value) for key, value in arguments if key != "state_steps"]
            for row in range(len(args[0])):  # each row may be on a device of its own
                picked = [(key, _row(value, row)) for key, value in arguments]
                self._run(operator.name, _operands(picked, operator.written), _row(result, row))
        elif operator.name == "lift_fresh":  # `torch.tensor` has made its operand, which is new
            self._run(operator.name, [], result)
        else:
            self._run(operator.name, _operands(arguments, operator.written), result)

    def _run(self, name: str, operands: Operands, result: Any) -> None:
        placed = []
        devices = []
        for tensor, write in operands:
            if home := allocation_of(tensor):
                placed.append((home, write))
                if home.device not in devices:
                    devices.append(home.device)
        if self._strict or len(devices) > 1:
            self._check_devices(name, devices, operands)
        devices = devices or self.current_devices[-1:]
        if not devices:
            return
        stream = devices[-1].current_stream()
        if len(devices) > 1:
            # A copy between devices holds up the current streams of both, as on CUDA.
            barrier(stream, devices[0].current_stream())
        if not takes_only_a_layout(name):
            for home, write in placed:
                home.access(stream, name, write=write)
        for output in tensors_in(result):
            if _is_new(output, operands):
                allocate(output, devices[0], stream, name).access(stream, name, write=True)
        stream.spend(self._cost(name) if self._cost else 0.0)
        if len(devices) > 1:
            barrier(devices[0].current_stream(), stream)
        if placed and name in BLOCKING_OPERATORS:
            self.host_reads.append(devices[0].name)
            stream.synchronize()

    def _check_devices(self, name: str, devices: list[Any], operands: Operands) -> None:
        found = [device.name for device in devices]
        if self._strict and any(t.dim() and allocation_of(t) is None for t, _ in operands):
            found.append("the host")
        if len(found) > 1 and name != "copy_":
            raise StreamRaceError(f"{name} expected one device, but found {' and '.join(found)}")


@contextmanager
def checking(
    cost: Callable[[str], float] | None = None, *, strict: bool = False
) -> Iterator[RaceChecker]:
    """Switch the checker on. Inside another such block, that one's checker goes on."""
    if RaceChecker.active is not None:
        yield RaceChecker.active
        return
    RaceChecker.active = checker = RaceChecker(cost, strict)
    Host.outruns_devices = True
    try:
        with checker:
            yield checker
    finally:
        RaceChecker.active = None
        Host.outruns_devices = False


@cache
def _describe(func: Any) -> _Operator | None:
    """None if it gives a stream no work."""
    name = func.overloadpacket.__name__
    if func.namespace != "aten" or (func.is_view and name != "lift_fresh"):
        return None
    arguments = schema_of(func).arguments
    return _Operator(
        name=name,
        arguments=[a.name for a in arguments],
        written={a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write},
        takes_lists=name.startswith(LIST_OPERATOR_PREFIXES),
    )


def _is_new(output: Tensor, operands: Operands) -> bool:
    for operand, _ in operands:
        if output is operand:
            return False
    return output.layout is torch.strided and not output.is_meta and allocation_of(output) is None


def _row(value: Any, row: int) -> Any:
    if isinstance(value, _SEQUENCES):
        return value[row : row + 1]
    return value


@cache
def takes_only_a_layout(operation: str) -> bool:
    """Whether it copies its operands' shape and type, and reads none of their elements."""
    return operation.endswith("_like") or operation.startswith("new_")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, _SEQUENCES):
        return [item for item in value if isinstance(item, Tensor)]
    return []


def _operands(arguments: list[tuple[str, Any]], written: set[str]) -> Operands:
    return [(tensor, key in written) for key, value in arguments for tensor in tensors_in(value)]
