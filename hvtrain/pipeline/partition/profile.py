"""Trial runs that show how a model executes. They leave no mark on it.

A layer sequence is measured a layer at a time, backward pass included (`measure_layers`). Any other
model can only be called whole, so it runs without gradients, and its backward pass and what it
would save are estimated (`profile_model`).
"""

import copy
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from hvtrain.devices.base import Device
from hvtrain.errors import InputError
from hvtrain.internals import base_of
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.unmodified.relocation import Relocation
from hvtrain.randomness import randomness_kept
from hvtrain.tree import flatten, map_tensors
from hvtrain.weights.levels import OptLevel
from hvtrain.weights.slots import buffer_slots, substituted, tensor_names_of, tensors_of

_REPEATS = 3  # the fastest counts, so the first serves as a warm-up


class Profile(TypedDict):
    """A position is the number of module calls begun so far. As JSON, ranks can share it."""

    entered: dict[str, int]  # module name -> position of its first call
    used: dict[str, list[int]]  # parameter or buffer name -> positions
    seconds: list[float]  # by position, like the next
    activation_bytes: list[int]


def profile_model(
    model: nn.Module, inputs: Any, device: Device, precision: OptLevel, *, timed: bool = False
) -> Profile:
    """Run the forward pass on one device, fetching each weight only while it is used."""
    repeats = _REPEATS if timed else 1
    runs = [_Profiler(model, device).run(inputs, precision) for _ in range(repeats)]
    by_position = zip(*(run["seconds"] for run in runs), strict=False)
    profile = runs[0]
    # A backward pass costs about twice the forward pass.
    profile["seconds"] = [3 * min(seconds) for seconds in by_position]
    return profile


class _Profiler:
    def __init__(self, model: nn.Module, device: Device) -> None:
        self.device = device.torch_device
        self._model = model
        self._backend = device
        self._names = {id(tensor): name for tensor, name in tensor_names_of(model).items()}
        self._buffers: dict[int, str] = {}
        self._found = Profile(entered={}, used={}, seconds=[0.0], activation_bytes=[0])
        self._lap_began = 0.0

    def run(self, inputs: Any, precision: OptLevel) -> Profile:
        slots = buffer_slots([self._model])
        with _trial(self._backend), torch.no_grad(), ExitStack() as hooks:
            stand_ins = [_fetch(slot.tensor, self._backend) for slot in slots]
            for slot, stand_in in zip(slots, stand_ins, strict=True):
                self._buffers[id(stand_in)] = self._names[id(slot.tensor)]
            for name, module in self._model.named_modules():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
            inputs = precision.cast_inputs(map_tensors(self._backend.upload, inputs))
            self._lap(count=False)
            with substituted(slots, stand_ins), precision.autocast(self.device.type):
                with torch.compiler.set_stance("force_eager"), Relocation(self):
                    call(self._model, inputs)
                self._lap()
        return self._found

    def localise(self, tensor: Tensor) -> Tensor:
        if name := self._names.get(id(tensor)) or self._buffers.get(id(tensor)):
            self._found["used"].setdefault(name, []).append(len(self._found["seconds"]) - 1)
        if id(tensor) not in self._names:
            return tensor
        self._lap()
        fetched = _fetch(tensor, self._backend)
        self._lap(count=False)
        return fetched

    def graph_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def adopt(self, result: Any) -> None:
        made = (tensor for tensor in flatten(result)[0] if base_of(tensor) is None)
        self._found["activation_bytes"][-1] += sum(t.numel() * t.itemsize for t in made)

    def _enter(self, name: str, *_: Any) -> None:
        self._lap()
        self._found["entered"].setdefault(name, len(self._found["seconds"]))
        self._found["seconds"].append(0.0)
        self._found["activation_bytes"].append(0)

    def _lap(self, *, count: bool = True) -> None:
        now = _finished_at(self._backend)
        if count:
            self._found["seconds"][-1] += now - self._lap_began
        self._lap_began = now


def measure_layers(
    layers: Sequence[nn.Module], inputs: Any, device: Device
) -> list[tuple[float, int]]:
    """Each layer's seconds, forward and backward, and the bytes that it saves in between.

    Only a copy of one layer is on the device at a time, so the model may be larger than it.
    """
    measured = []
    with _trial(device), torch.enable_grad():
        value = inputs
        for index, layer in enumerate(layers):
            twin = _twin(layer, device)
            run = partial(call, twin) if index == 0 else twin
            weights = {tensor.untyped_storage().data_ptr() for tensor in tensors_of([twin])}
            trials = [_time_layer(run, value, device, weights) for _ in range(_REPEATS)]
            measured.append((min(trial.seconds for trial in trials), trials[0].saved_bytes))
            value = trials[0].output
    return measured


class _LayerRun(NamedTuple):
    seconds: float
    saved_bytes: int
    output: Any  # cut from the graph


def _time_layer(run: Any, value: Any, device: Device, weights: set[int]) -> _LayerRun:
    saved: Counter[int] = Counter()

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout is torch.strided and tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    value = map_tensors(device.upload, value)
    began = _finished_at(device)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = run(value)
    if roots := [tensor for tensor in flatten(output)[0] if tensor.requires_grad]:
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    seconds = _finished_at(device) - began
    cut = map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad), output)
    return _LayerRun(seconds, saved.total(), cut)


def _fetch(weight: Tensor, device: Device) -> Tensor:
    """One that has no value yet is taken for zeros."""
    if weight.is_meta:
        return device.upload(torch.zeros_like(weight, device="cpu"))
    return device.upload(weight.detach())


def _twin(layer: nn.Module, device: Device) -> nn.Module:
    stand_ins: dict[int, Any] = {}
    for tensor in tensors_of([layer]):
        stand_in = _fetch(tensor, device)
        if isinstance(tensor, nn.Parameter):
            stand_in = nn.Parameter(stand_in, tensor.requires_grad)
        stand_ins[id(tensor)] = stand_in
    return _copy(layer, stand_ins)


def same_weights(model: nn.Module) -> nn.Module:
    """A copy of all but its tensors, so that what a first call sets up stays in the copy."""
    return _copy(model, {id(tensor): tensor for tensor in tensors_of([model])})


def _copy(layer: nn.Module, stand_ins: dict[int, Any]) -> nn.Module:
    try:
        return copy.deepcopy(layer, stand_ins)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"Measuring a {type(layer).__name__} needs a copy of it, which failed ({error}). "
            "Drop `sample`, and balance by parameters or pass `split`."
        ) from error


@contextmanager
def _trial(device: Device) -> Iterator[None]:
    with randomness_kept(device.generators()), device.use(device.current_stream()):
        yield


def _finished_at(device: Device) -> float:
    # The host runs ahead of the device, so without this its clock would time only the launches.
    device.current_stream().synchronize()
    return time.perf_counter()
