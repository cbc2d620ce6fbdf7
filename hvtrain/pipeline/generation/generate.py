"""One call of the model's `generate`, which leaves no mark on it or on the random streams."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.bits import as_flat, as_words
from hvtrain.control.exceptions import ends_the_job
from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError, TrainingFault, shared
from hvtrain.pipeline.generation.lockstep import Lockstep
from hvtrain.pipeline.generation.relay import Relay
from hvtrain.pipeline.generation.residence import Residences
from hvtrain.pipeline.generation.sampling import SamplingStreams
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.unmodified.calls import Operands, edited_by, name_of
from hvtrain.randomness import streams_of
from hvtrain.tensor_parallel.in_step import failing_together
from hvtrain.tree import ATOMS, flatten, map_tensors, unflatten, without_objects
from hvtrain.weights.saved import Saved

_OTHER_ARGUMENTS = (
    "The ranks of one replica must give generate the same {names}. Divide the prompts by "
    "job.replica, not by rank."
)
_OTHER_RESULTS = (
    "The ranks of one replica have generated different {names}. A logits processor or a stopping "
    "criterion must do the same on all."
)


class Generation:
    def __init__(self, model: SplitModel) -> None:
        self._model = model
        self._streams = SamplingStreams()
        if model.mesh.own_replica.size > 1:
            for module in _generating(model.model):
                vars(module)["generate"] = _only_through_the_pipeline

    def run(self, inputs: Any, options: dict[str, Any]) -> Any:
        """Every rank of a replica calls this."""
        model = self._model
        if not hasattr(model.model, "generate"):
            raise InputError(
                f"A {type(model.model).__name__} has no generate method. If it holds a language "
                "model, give it one that calls that model's."
            )
        if isinstance(inputs, Mapping):
            options = {**inputs, **options}
        elif isinstance(inputs, Tensor):
            options = {"inputs": inputs, **options}
        else:
            raise InputError(
                f"generate needs token ids or a mapping, not a {type(inputs).__name__}. Pass it "
                "tokenizer(texts, return_tensors='pt', padding=True, padding_side='left')."
            )
        self._require_same(options, _OTHER_ARGUMENTS)
        with self._leaving_no_mark():
            arguments = {name: self._upload(value) for name, value in options.items()}
            if model.mesh.stages > 1:
                result = self._across_ranks(arguments)
            else:
                result = self._within_one_rank(arguments)
        self._require_same({"tokens": getattr(result, "sequences", result)}, _OTHER_RESULTS)
        given = next((value for value in options.values() if isinstance(value, Tensor)), None)
        if given is None:
            return result
        return map_tensors(lambda tensor: tensor.to(given.device), result)

    @property
    def _device(self) -> torch.device:
        return self._model.layout.distinct_workers()[0].device.torch_device

    def _upload(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self._model.precision.cast_inputs(value.to(self._device))

    @contextmanager
    def _leaving_no_mark(self) -> Iterator[None]:
        model = self._model
        progress = model.mesh.progress
        position = progress.position
        devices = [worker.device for worker in model.layout.distinct_workers()]
        with ExitStack() as stack:
            stack.callback(Saved.take([model.model], devices).restore)
            stack.enter_context(self._streams.in_use(streams_of(devices), model.mesh.own_replica))
            stack.enter_context(model.slices.in_use(generators=()))
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(model.precision.autocast(self._device.type))
            for module in model.model.modules():
                module.training = False  # not by eval(), in which a model may merge its weights
            for module in _generating(model.model):
                if vars(module).get("generate") is _only_through_the_pipeline:
                    del vars(module)["generate"]
                stack.enter_context(module.register_forward_pre_hook(self._note_token))
            yield
        progress.at(*position)

    def _note_token(self, *_: Any) -> None:
        self._model.mesh.progress.at("generate")  # or the watchdog would take this for a hang

    def _within_one_rank(self, arguments: dict[str, Any]) -> Any:
        self._model.require_values()
        devices = {worker.device.torch_device for worker in self._model.layout.distinct_workers()}
        with ExitStack() as stack:
            if len(devices) > 1:
                stack.enter_context(_AcrossDevices())
            return self._call(arguments)

    def _across_ranks(self, arguments: dict[str, Any]) -> Any:
        model = self._model
        mesh = model.mesh
        relay = Relay(mesh.pipeline, mesh.progress.step)
        mode = Lockstep(Residences(model.placement), relay, mesh.here.stage, self._device)

        def note_logits(_: nn.Module, __: Any, output: Any) -> None:
            mode.logits = getattr(output, "logits", None)

        try:
            model.require_values()
            with ExitStack() as stack:
                for module in _generating(model.model):
                    stack.enter_context(module.register_forward_hook(note_logits))
                for module in filter(_is_quantised, model.model.modules()):
                    as_one = partial(mode.call_as_one, module)
                    stack.enter_context(intercepted(module, "forward", as_one))
                with mode:
                    result = self._call(arguments)
            # The cache is left out, since each rank has only its own layers'.
            tensors, structure = flatten(result)
            result = unflatten([*map(mode.everywhere, tensors)], without_objects(structure))
        except Exception as error:
            is_cut_off = mesh.progress.waiting_in is not None or isinstance(error, TrainingFault)
            if is_cut_off or ends_the_job(error, mesh.progress.position):
                raise
            relay.finish(error)
            raise
        relay.finish(None)
        return result

    def _call(self, arguments: dict[str, Any]) -> Any:
        generate: Any = self._model.model.generate
        with failing_together(self._model.mesh):
            if "inputs" in arguments:  # its name differs from model to model
                return generate(arguments.pop("inputs"), **arguments)
            return generate(**arguments)

    def _require_same(self, values: dict[str, Any], message: str) -> None:
        replica = self._model.mesh.own_replica
        if replica.size == 1:
            return
        # Each rank makes its own masks and picks its own tokens, so a difference would go unseen.
        first, *others = replica.gather({name: _digest(value) for name, value in values.items()})
        differing = {n for other in others for n in first | other if first.get(n) != other.get(n)}
        if differing:
            raise shared(InputError(message.format(names=", ".join(sorted(differing)))))


class _AcrossDevices(TorchFunctionMode):
    """For one rank's several GPUs: each call is made where its weight or its largest operand is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = name_of(func)
        on_cards = [tensor for tensor in Operands(name, args, kwargs).tensors if tensor.is_cuda]
        if len({tensor.device for tensor in on_cards}) > 1:
            weights = [tensor for tensor in on_cards if isinstance(tensor, nn.Parameter)]
            fixed = edited_by(name, args, kwargs) or weights or on_cards
            device = max(fixed, key=torch.numel).device
            args, kwargs = map_tensors(lambda t: t.to(device) if t.is_cuda else t, (args, kwargs))
        return func(*args, **kwargs)


def _generating(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(type(module), "generate")]


def _is_quantised(module: nn.Module) -> bool:
    return any(type(weight) is not nn.Parameter for weight in module.parameters(recurse=False))


def _digest(value: Any) -> str | None:
    """None for an object, such as a streamer, which one rank alone may have."""
    if isinstance(value, Tensor):
        data = as_words(as_flat(value.cpu()), 1).numpy()
        return f"{list(value.shape)} {zlib.crc32(data.data)}"
    if type(value) in ATOMS and value is not None:
        return repr(value)
    return None


def _only_through_the_pipeline(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "This model is spread over ranks, so its own generate() cannot run. Call "
        "pipe.generate(inputs, ...) on every rank."
    )
