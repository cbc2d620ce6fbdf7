"""One stage's call of the model's `forward`: read the log, compute, and leave at the next cut."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hvtrain.bits import has_storage
from hvtrain.errors import InputError
from hvtrain.internals import no_function_modes
from hvtrain.pipeline.unmodified.blocks import Blocks
from hvtrain.pipeline.unmodified.calls import Call, Operands, name_of
from hvtrain.pipeline.unmodified.checkpoints import require_outside_checkpoint
from hvtrain.pipeline.unmodified.edits import Edits
from hvtrain.pipeline.unmodified.entries import Cue, Entry, Observed
from hvtrain.pipeline.unmodified.examiner import (
    GRAPH_CALLS,
    NUMPY_CALLS,
    Arguments,
    Sealing,
    are_plain,
)
from hvtrain.pipeline.unmodified.late_effects import set_attributes
from hvtrain.pipeline.unmodified.log import Log
from hvtrain.pipeline.unmodified.relocation import DEVICE, FREEZING, METADATA, retarget
from hvtrain.pipeline.unmodified.stale import StaleValues
from hvtrain.tree import flatten, map_tensors

WAY_ROUND = (
    "Split the model elsewhere, or keep all its stages in one rank under schedule='1f1b', which "
    "has no such limit."
)


class Handover(NamedTuple):
    """What goes to the next stage beside the live tensors."""

    entries: list[Entry] = []  # noqa: RUF012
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
    stale: StaleValues
    repeats_blocks: bool  # this rank runs an earlier block's Python more than once a micro-batch
    keeps: bool  # whether results without a gradient wait here for this rank's next lap


class Forward(TorchFunctionMode):
    """`received` are those of `handover` and those kept, by number. This call may edit them."""

    def __init__(self, setting: Setting, handover: Handover, received: dict[int, Tensor]) -> None:
        super().__init__()
        self._setting = setting
        self._handover = handover
        self._received = received
        self.log = Log(handover.entries, handover.tensors, setting.weights)
        self.reading = setting.stage > 0
        self._writing = setting.stage < setting.stages - 1
        self.around_earlier_block: Callable[[nn.Module], AbstractContextManager[Any]] = nullcontext
        self.sent: tuple[Handover, list[Tensor]] | None = None
        self.kept: dict[int, Tensor] = {}  # for this rank's next lap, by number
        self.reached = 0
        self._edits = Edits()
        self._exposed: set[int | None] = set()
        self._earlier_generators: list[torch.Generator] = []
        self._is_logged = True
        self._earlier_blocks: set[nn.Module] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        log = self.log
        name = name_of(func)
        if func == DEVICE:
            if id(args[0]) in log.on_host:
                return torch.device("cpu")
            if args[0].is_meta:
                return self._setting.device
            return retarget(func(*args), self._setting.device)
        if func in FREEZING and id(args[0]) in log.weight_names:
            return func(*args, **kwargs)  # every stage for itself, as when peft disables adapters
        operands = Operands(name, args, kwargs)
        if self.reading:
            self._earlier_generators += operands.generators
            on_meta = partial(_on_meta, func, args, kwargs)
            result = log.read(log.call_to_read(name, operands), on_meta)
            if result is Cue.RUN:
                return func(*args, **kwargs)
            return result
        if func not in METADATA:
            self._guard(name, operands, args)
        if not (self._writing and self._is_logged):
            return func(*args, **kwargs)
        call = log.call_to_write(name, operands)
        result = func(*args, **kwargs)
        if operands.tensors or flatten(result)[0]:
            log.write(call, result)
        else:
            log.write(call, Cue.RUN)
        return result

    def call_as_one(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For `vmap`, within which a placeholder cannot stand in for a tensor."""
        is_wanted = self._is_logged and (self.reading or self._writing)
        if torch.compiler.is_compiling() or not is_wanted:
            return function(*args, **kwargs)
        log = self.log
        blocks = self._setting.blocks
        with no_function_modes():
            operands = Operands("vmap", (), kwargs)
            operands.add_what_it_holds(args)
            if self.reading:
                return log.read(log.call_to_read("vmap", operands))
            call = log.call_to_write("vmap", operands)
        follower = blocks.follower
        blocks.follower = None
        self._is_logged = False
        try:
            result = function(*args, **kwargs)
        finally:
            blocks.follower = follower
            self._is_logged = True
        with no_function_modes():
            log.write(call, result)
        return result

    def pass_through(self, name: str, value: Any) -> Any:
        """A value that only the first stage has; the others get placeholders."""
        if self.reading:
            return self.log.read(Call(name))
        self.log.write(Call(name), value)
        return value

    def enter(self, stage: int) -> None:
        if stage <= self.reached:
            return
        self.reached = stage
        require_outside_checkpoint(stage)
        with no_function_modes():
            if not self.reading:
                self.log.write(Call(f"stage {stage}"), Cue.CUT)
            elif self.log.read(Call(f"stage {stage}")) and not self.log.has_unread:
                self._arrive()
            if not self.reading and stage > self._setting.stage:
                self.sent = self._hand_over()
                raise Leave

    def call_block(self, block: nn.Module, arguments: Arguments) -> Any:
        name = f"'{self._setting.blocks.names[block]}'"
        if are_plain(arguments):
            operands = Operands(name, *arguments)
        else:  # such a block is open, and its own calls are compared
            operands = Operands(name, (), {})
        if self.reading:
            self._earlier_blocks.add(block)
            return self._read_block(block, name, operands, arguments)
        return self._run_block(block, name, operands, arguments)

    def bring(self, arguments: Arguments) -> Arguments:
        return arguments  # the placeholders have become real where they were

    def require_unedited(self) -> None:
        if what := self._edits.found():
            raise self.refusal(f"forward() edits in place {what}")

    def require_same_state_so_far(self) -> None:
        require_same_state(self, self._handover.state, self._setting.state())

    def watch(self, tensor: Tensor, what: str) -> None:
        """An edit of this tensor would not reach all who see it in the unsplit model."""
        self._edits.watch(tensor, what)

    def refusal(self, reason: str, remedy: str = WAY_ROUND) -> InputError:
        return InputError(
            f"The model cannot be cut around stage {self._setting.stage}: {reason}. {remedy}"
        )

    def _read_block(
        self, block: nn.Module, name: str, operands: Operands, arguments: Arguments
    ) -> Any:
        blocks = self._setting.blocks
        log = self.log
        with no_function_modes():
            found = log.read(log.call_to_read(name, operands))
            if isinstance(found, Observed) and blocks.has_hooks(block):
                found = Cue.RUN
            elif isinstance(found, Observed):
                found = log.pass_over(found)
        if found is Cue.RUN:
            log.compares_settings = not self._setting.repeats_blocks  # its counters may be ahead
            with self.around_earlier_block(block):
                result = blocks.call(block, arguments)
            log.compares_settings = True
            return result
        if isinstance(found, list):  # no sealed block returns one
            found, attributes = found
            with self.around_earlier_block(block):
                set_attributes(block, attributes)
        return found

    def _run_block(
        self, block: nn.Module, name: str, operands: Operands, arguments: Arguments
    ) -> Any:
        blocks = self._setting.blocks
        log = self.log
        with no_function_modes():
            self._guard(name, operands, ())
        if not self._writing:
            return blocks.run(block, arguments, self).result
        with no_function_modes():
            call = log.call_to_write(name, operands)
        position = len(log.entries)
        count = log.count
        log.write(call, Cue.RUN)
        result, verdict, effects = blocks.run(block, arguments, self)
        if effects.hides_gradient:
            raise self.refusal(
                f"{name} has begun to keep a tensor in a list or a dict, which it did not in the "
                "first step",
                "Keep one there in every step, if only a zero, or set it as an attribute.",
            )
        with no_function_modes():
            if verdict is Sealing.SEALED:
                log.rewind(position, count)
                if effects.attributes:
                    log.write(call, [result, effects.attributes])
                else:
                    log.write(call, result)
            elif verdict is Sealing.OBSERVED:
                observed = Observed(len(log.entries), log.describe(result))
                log.entries[position] = Entry(call, observed)
        return result

    def _guard(self, call: str, operands: Operands, args: Any) -> None:
        setting = self._setting
        log = self.log
        if any(generator in self._earlier_generators for generator in operands.generators):
            raise self.refusal(
                f"{call} draws from a torch.Generator that an earlier stage has drawn from too, "
                "and each stage would draw the same numbers",
                "Drop `generator=`, as hvtrain seeds each stage, or give each part its own.",
            )
        for tensor in operands.tensors:
            if (weight := log.weight_names.get(id(tensor))) and weight not in setting.held:
                raise self.refusal(
                    f"it uses '{weight}', which was given to another stage",
                    "Pass the Pipeline `sample=`, the inputs of a batch that uses it, so that it "
                    "sees the order in which weights are used.",
                )
            if tensor.is_meta:
                raise self.refusal(
                    f"{call} is given a tensor that an earlier stage made in TorchScript or an "
                    "extension outside any block, kept from an earlier micro-batch, or left over "
                    "from a loop over a set"
                )
            if self._writing and self._is_logged and not weight and log.number_of(tensor) is None:
                what = "a tensor that no torch call of this pass has made"
                self._edits.watch(tensor, what, only_while_kept=True)
        if call in NUMPY_CALLS:
            self._exposed.add(log.number_of(operands.tensors[0]))
        elif call in GRAPH_CALLS and setting.stage:
            subjects = operands.tensors[:1]
            if call == "grad":
                subjects = flatten(args[1])[0]
            if call == "backward" or any(
                log.number_of(t) in self._handover.numbers for t in subjects
            ):
                raise self.refusal(f"forward() calls {call} for a tensor from an earlier stage")

    def _arrive(self) -> None:
        handover = self._handover
        self.reading = False
        values = self._received | {n: self._received[n].cpu() for n in handover.on_host}
        self._received = {}
        for number, tensor in self.log.fill_in(values).items():
            if number in handover.aliased:
                self.watch(tensor, "a tensor that shared its memory with another before the cut")
        self.require_same_state_so_far()
        if name := self._setting.stale.arrive(self._earlier_blocks):
            raise self.refusal(
                f"forward() changes '{name}' after the cut, and a module before the cut reads it, "
                "in a stage that never sees the change",
                "Change it at the top of forward(), or between steps. Or keep all stages in one "
                "rank under schedule='1f1b'.",
            )
        self._setting.arrive()

    def _hand_over(self) -> tuple[Handover, list[Tensor]]:
        live = dict(self.log.live())
        device = self._setting.device
        if self._exposed & live.keys():
            raise self.refusal("a tensor that shares its memory with a NumPy array crosses the cut")
        strided = filter(has_storage, (*live.values(), *self._setting.weights.values()))
        sharers = Counter(id(tensor.untyped_storage()) for tensor in strided)
        aliased = [
            number
            for number, tensor in live.items()
            if number in self._handover.aliased
            or (has_storage(tensor) and sharers[id(tensor.untyped_storage())] > 1)
        ]
        if self._setting.keeps:
            self.kept = {n: t for n, t in live.items() if n not in aliased and self._can_wait(n, t)}
            live = {number: tensor for number, tensor in live.items() if number not in self.kept}
        on_host = [number for number, t in live.items() if t.is_cpu and device.type != "cpu"]
        tensors = [t.to(device) if n in on_host else t for n, t in live.items()]
        entries = list(self.log.entries)
        state = self._setting.state()
        return Handover(entries, self.log.count, (*live,), (*on_host,), (*aliased,), state), tensors

    def _can_wait(self, number: int, tensor: Tensor) -> bool:
        """For a stage that `keeps`, the profile has shown that no other rank reads such a one."""
        is_own = number not in self._handover.numbers
        return is_own and tensor.is_floating_point() and not tensor.requires_grad


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    args, kwargs = map_tensors(partial(torch.empty_like, device="meta"), (args, kwargs))
    return func(*args, **kwargs)


def require_same_state(forward: Forward, theirs: dict[str, Any], ours: dict[str, Any]) -> None:
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name, ()) != ours.get(name, ()):
            raise forward.refusal(
                f"its attribute '{name}' has come to differ between stages, each of which runs "
                "forward() only as far as its own end"
            )
