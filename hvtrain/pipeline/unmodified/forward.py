"""One stage's call of the model's `forward`: read the log, compute, and leave at the next cut."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.errors import InputError
from hvtrain.internals import no_function_modes, version_of
from hvtrain.pipeline.unmodified.blocks import GRAPH_CALLS, NUMPY_CALLS, Arguments, Blocks
from hvtrain.pipeline.unmodified.checkpoints import require_outside_checkpoint
from hvtrain.pipeline.unmodified.log import Log, Mark
from hvtrain.pipeline.unmodified.relocation import DEVICE, METADATA, retarget
from hvtrain.tree import flatten

WAY_ROUND = (
    "Split the model elsewhere, or keep all its stages in one rank under schedule='1f1b', which "
    "has no such limit."
)


class Handover(NamedTuple):
    """What goes to the next stage beside the live tensors."""

    entries: list[tuple[str, Any]] = []  # noqa: RUF012
    tensors: int = 0  # how many the entries number
    numbers: tuple[int, ...] = ()  # of the live ones
    on_host: tuple[int, ...] = ()
    aliased: tuple[int, ...] = ()  # those that shared memory, and no longer do
    state: dict[str, Any] = {}  # noqa: RUF012  # how the glue's attributes stood at the cut


class Leave(BaseException):
    """Unwinds `forward` at a cut. A model's `except Exception` must not catch it."""


class Setting(NamedTuple):
    stage: int
    stages: int
    device: torch.device
    blocks: Blocks
    weights: dict[str, Tensor]  # all of the model's, by name
    held: set[str]  # those that this stage may use
    arrive: Callable[[], None]  # called as its own part begins
    state: Callable[[], dict[str, Any]]


class Forward(TorchFunctionMode):
    """`received` are the tensors of `handover`, which this call may edit."""

    def __init__(self, setting: Setting, handover: Handover, received: list[Tensor]) -> None:
        super().__init__()
        self._setting, self._handover, self._received = setting, handover, received
        self.log = Log(handover.entries, handover.tensors, setting.weights)
        self.reading, self._writing = setting.stage > 0, setting.stage < setting.stages - 1
        self.before_reading_block: Callable[[nn.Module], None] = lambda _: None
        self.sent: tuple[Handover, list[Tensor]] | None = None
        self._reached = 0
        self._watched: dict[Any, tuple[Tensor, int, str]] = {}
        self._exposed: set[int | None] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, log, name = kwargs or {}, self.log, getattr(func, "__name__", "a function")
        if func == DEVICE:
            if id(args[0]) in log.on_host:
                return torch.device("cpu")
            own = self._setting.device
            return own if args[0].is_meta else retarget(func(*args), own)
        if self.reading:
            result = log.read(name)
            return func(*args, **kwargs) if result is Mark.RUN else result
        operands = flatten((args, kwargs))[0]
        if func not in METADATA:
            self._guard(name, operands, args)
        result = func(*args, **kwargs)
        if self._writing:
            log.write(name, result if operands or flatten(result)[0] else Mark.RUN)
        return result

    def pass_through(self, name: str, value: Any) -> Any:
        """A value that only the first stage has; the others get placeholders."""
        if self.reading:
            return self.log.read(name)
        self.log.write(name, value)
        return value

    def enter(self, stage: int) -> None:
        if stage <= self._reached:
            return
        self._reached = stage
        require_outside_checkpoint(stage)
        with no_function_modes():
            if not self.reading:
                self.log.write(f"stage {stage}", Mark.CUT)
            elif self.log.read(f"stage {stage}") and not self.log.has_unread:
                self._arrive()
            if not self.reading and stage > self._setting.stage:
                self.sent = self._hand_over()
                raise Leave

    def call_block(self, block: nn.Module, arguments: Arguments) -> Any:
        blocks, log = self._setting.blocks, self.log
        name = f"'{blocks.names[block]}'"
        if self.reading:
            with no_function_modes():
                result = log.read(name)
            if result is not Mark.RUN:
                return result
            self.before_reading_block(block)
            return blocks.call(block, arguments)
        with no_function_modes():
            self._guard(name, flatten(arguments)[0], ())
        before = len(log.entries), log.count
        log.write(name, Mark.RUN)
        result, was_sealed = blocks.run(block, arguments, self)
        if was_sealed and self._writing:
            with no_function_modes():
                log.rewind(*before)
                log.write(name, result)
        return result

    def bring(self, arguments: Arguments) -> Arguments:
        return arguments  # the placeholders have become real where they were

    def require_unedited(self) -> None:
        for alias, version, what in self._watched.values():
            if version_of(alias) != version:
                raise self.refusal(f"forward() edits in place {what}")

    def watch(self, tensor: Tensor, what: str) -> None:
        """An edit of this tensor would not reach all who see it in the unsplit model."""
        key = id(tensor), id(tensor.untyped_storage()) if tensor.layout is torch.strided else 0
        if key not in self._watched:  # an alias, which outlasts it without making it look needed
            self._watched[key] = tensor.detach(), version_of(tensor), what

    def refusal(self, reason: str, remedy: str = WAY_ROUND) -> InputError:
        return InputError(
            f"The model cannot be cut around stage {self._setting.stage}: {reason}. {remedy}"
        )

    def _guard(self, call: str, operands: list[Tensor], args: Any) -> None:
        setting, log = self._setting, self.log
        for tensor in operands:
            if (weight := log.weight_names.get(id(tensor))) and weight not in setting.held:
                raise self.refusal(
                    f"it uses '{weight}', which was given to another stage",
                    "Pass the Pipeline `sample=`, the inputs of a batch that uses it, so that it "
                    "sees the order in which weights are used.",
                )
            if tensor.is_meta:
                raise self.refusal(
                    f"{call} is given a tensor that an earlier stage made in TorchScript or an "
                    "extension outside any block, or kept from an earlier micro-batch"
                )
            if self._writing and not weight and log.number_of(tensor) is None:
                self.watch(tensor, "a tensor that no torch call of this pass has made")
        if call in NUMPY_CALLS:
            self._exposed.add(log.number_of(operands[0]))
        elif call in GRAPH_CALLS and setting.stage:
            subjects = flatten(args[1])[0] if call == "grad" else operands[:1]
            if call == "backward" or any(
                log.number_of(t) in self._handover.numbers for t in subjects
            ):
                raise self.refusal(f"forward() calls {call} for a tensor from an earlier stage")

    def _arrive(self) -> None:
        handover, self.reading = self._handover, False
        values = dict(zip(handover.numbers, self._received, strict=True))
        values |= {number: values[number].cpu() for number in handover.on_host}
        self._received = []
        for number, tensor in zip(values, self.log.fill_in(values), strict=True):
            if number in handover.aliased:
                self.watch(tensor, "a tensor that shared its memory with another before the cut")
        require_same_state(self, handover.state, self._setting.state())
        self._setting.arrive()

    def _hand_over(self) -> tuple[Handover, list[Tensor]]:
        live, device = dict(self.log.live()), self._setting.device
        if self._exposed & live.keys():
            raise self.refusal("a tensor that shares its memory with a NumPy array crosses the cut")
        strided = [
            t
            for t in (*live.values(), *self._setting.weights.values())
            if t.layout is torch.strided
        ]
        sharers = Counter(id(tensor.untyped_storage()) for tensor in strided)
        aliased = [
            number
            for number, tensor in live.items()
            if number in self._handover.aliased
            or (tensor.layout is torch.strided and sharers[id(tensor.untyped_storage())] > 1)
        ]
        on_host = [number for number, t in live.items() if t.is_cpu and device.type != "cpu"]
        tensors = [t.to(device) if n in on_host else t for n, t in live.items()]
        entries, state = list(self.log.entries), self._setting.state()
        return Handover(entries, self.log.count, (*live,), (*on_host,), (*aliased,), state), tensors


def require_same_state(forward: Forward, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name, ()) != ours.get(name, ()):
            raise forward.refusal(
                f"its attribute '{name}' has come to differ between stages, each of which runs "
                "forward() only as far as its own end"
            )
