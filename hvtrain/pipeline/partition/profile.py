"""A trial run that shows how a model executes. It leaves no mark on it.

It runs without gradients, so its backward pass and what that would save are estimated.
"""

import copy
import mmap
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from hvtrain.devices.base import Device
from hvtrain.internals import base_of, no_function_modes
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.logits.deferred import Deferred
from hvtrain.pipeline.logits.head import Head
from hvtrain.pipeline.partition.operations import OperationCounter
from hvtrain.pipeline.unmodified.relocation import Relocation
from hvtrain.randomness import randomness_kept
from hvtrain.tree import flatten, map_tensors
from hvtrain.weights.levels import OptLevel
from hvtrain.weights.slots import all_slots, buffer_slots, substituted, tensor_names_of, tensors_of

_REPEATS = 3  # the fastest counts, so the first serves as a warm-up


class Profile(TypedDict):
    """A position is the number of module calls begun so far. As JSON, ranks can share it."""

    calls: list[str]  # the name of the module whose call begins at each position
    used: dict[str, list[int]]  # parameter or buffer name -> positions
    reads: list[tuple[int, int]]  # a floating tensor made at one position is read at the other
    lookups: list[int]  # the positions at which a table is looked up
    seconds: list[float]  # by position, like the rest
    activation_bytes: list[int]
    operations: list[int]  # of the forward pass; zero where none were counted


class Layer(nn.Module):
    """One of a `Chain`. It has all its weights while it runs, as an extension's kernel needs."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class Chain(nn.Module):
    """A sequence of layers, as a model that can be profiled."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(Layer, layers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, *rest = self.layers
        value = first(*args, **kwargs)
        for layer in rest:
            value = layer(value)
        return value


def blank_profile(positions: int) -> Profile:
    return Profile(
        calls=[""] * positions,
        used={},
        reads=[],
        lookups=[],
        seconds=[0.0] * positions,
        activation_bytes=[0] * positions,
        operations=[0] * positions,
    )


def without_sizes(profile: Profile) -> Profile:
    """Only what is the same for every batch, so that a resumed run is split as it was."""
    blank = blank_profile(len(profile["seconds"]))
    blank["calls"] = profile["calls"]
    blank["reads"] = profile["reads"]
    blank["used"] = profile["used"]
    blank["lookups"] = profile["lookups"]
    return blank


def profile_model(
    model: nn.Module,
    inputs: Any,
    device: Device,
    precision: OptLevel,
    *,
    timed: bool = False,
    values_matter: bool = True,
) -> Profile:
    """Run the forward pass on one device, fetching each weight only while it is used."""
    has_values = values_matter and not any(weight.is_meta for weight in model.parameters())
    counter = OperationCounter(skips=not has_values)
    with Head(model).deferring(lambda: inputs):  # or this would need more memory than a step
        profile = _Profiler(model, device, counter).run(inputs, precision)
    profile["seconds"] = [0.0] * len(profile["seconds"])
    if timed:
        runs = [_Profiler(model, device, None).run(inputs, precision) for _ in range(_REPEATS)]
        # Not strictly, since layer drop may change the number of positions.
        by_position = zip(profile["seconds"], *(run["seconds"] for run in runs), strict=False)
        for position, (_, *seconds) in enumerate(by_position):
            # A backward pass costs about twice the forward pass.
            profile["seconds"][position] = 3 * min(seconds)
    return profile


class _Profiler:
    """A run that counts operations is slower, so a timed one has no `counter`."""

    def __init__(self, model: nn.Module, device: Device, counter: OperationCounter | None) -> None:
        self.device = device.torch_device
        self._model = model
        self._backend = device
        self._counter = counter
        self._names = {id(tensor): name for tensor, name in tensor_names_of(model).items()}
        self._buffers: dict[int, str] = {}
        self._found = blank_profile(1)
        self._lent = ExitStack()  # the weights of the `Layer` that is running
        self._made_at = WeakIdKeyDictionary()
        self._reads: set[tuple[int, int]] = set()
        self._interval_began = 0.0

    def run(self, inputs: Any, precision: OptLevel) -> Profile:
        slots = buffer_slots([self._model])
        with _trial(self._backend), torch.no_grad(), ExitStack() as hooks:
            stand_ins = [_fetch(slot.tensor, self._backend) for slot in slots]
            for slot, stand_in in zip(slots, stand_ins, strict=True):
                self._buffers[id(stand_in)] = self._names[id(slot.tensor)]
            for name, module in self._model.named_modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = partial(self._enter, name)
                    hooks.enter_context(module.register_forward_pre_hook(enter))
            inputs = precision.cast_inputs(
                map_tensors(partial(_fetch, device=self._backend), inputs)
            )
            self._end_interval(count=False)
            with substituted(slots, stand_ins), precision.autocast(self.device.type):
                eager = torch.compiler.set_stance("force_eager")
                with self._lent, eager, self._counter or nullcontext(), Relocation(self):
                    call(self._model, inputs)
                self._end_position()
        self._found["reads"] = sorted(self._reads)
        return self._found

    @property
    def _position(self) -> int:
        return len(self._found["calls"]) - 1

    def localise(self, tensor: Tensor) -> Tensor:
        if name := self._names.get(id(tensor)) or self._buffers.get(id(tensor)):
            self._found["used"].setdefault(name, []).append(self._position)
        if (made := self._made_at.get(tensor, self._position)) != self._position:
            self._reads.add((made, self._position))
        if id(tensor) not in self._names:
            return tensor
        self._end_interval()
        fetched = _fetch(tensor, self._backend)
        self._end_interval(count=False)
        return fetched

    def graph_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def adopt(self, result: Any) -> None:
        if isinstance(result, Deferred) and result.call is None:
            [product] = result.formula.products
            self._found["operations"][-1] = 2 * result.numel() * product.hidden.size(-1)
        for tensor in flatten(result)[0]:
            if tensor.is_floating_point():
                self._made_at.setdefault(tensor, self._position)
            if base_of(tensor) is None:
                self._found["activation_bytes"][-1] += tensor.numel() * tensor.itemsize

    def _enter(self, name: str, module: nn.Module, _: Any) -> None:
        self._end_position()
        if isinstance(module, Layer):
            self._lent.close()
            with no_function_modes():
                slots = [s for s in all_slots([module]) if id(s.tensor) in self._names]
                fetched = [_fetch(slot.tensor, self._backend) for slot in slots]
            self._lent.enter_context(substituted(slots, fetched))
            self._end_interval(count=False)
        self._found["calls"].append(name)
        self._found["seconds"].append(0.0)
        self._found["activation_bytes"].append(0)
        self._found["operations"].append(0)

    def _end_position(self) -> None:
        self._end_interval()
        if (counter := self._counter) is None:
            return
        if counter.operations:  # none are of deferred logits that no loss has taken
            self._found["operations"][-1] = counter.operations
        if counter.lookups:
            self._found["lookups"].append(self._position)
        counter.operations = counter.lookups = 0

    def _end_interval(self, *, count: bool = True) -> None:
        now = _finished_at(self._backend)
        if count:
            self._found["seconds"][-1] += now - self._interval_began
        self._interval_began = now


def _fetch(weight: Tensor, device: Device) -> Tensor:
    """One that has no value yet is taken for zeros."""
    if not weight.is_meta:
        return device.upload(weight.detach())
    if device.is_the_host() and weight.is_contiguous() and weight.numel():
        # Fresh pages take no memory until they are written, which the heap's may have been.
        pages = mmap.mmap(-1, weight.nbytes, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=weight.dtype).view(weight.shape)
    return device.upload(torch.zeros_like(weight, device="cpu"))


def same_weights(model: nn.Module) -> nn.Module:
    """A copy of all but its tensors, so that what a first call sets up stays in the copy.

    It is the model itself if that cannot be copied.
    """
    try:
        return copy.deepcopy(model, {id(tensor): tensor for tensor in tensors_of([model])})
    except (TypeError, RuntimeError):  # it holds a lock, a file or the like
        return model


@contextmanager
def _trial(device: Device) -> Iterator[None]:
    with randomness_kept(device.generators()), device.use(device.current_stream()):
        yield


def _finished_at(device: Device) -> float:
    # The host runs ahead of the device, so without this its clock would time only the launches.
    device.current_stream().synchronize()
    return time.perf_counter()
