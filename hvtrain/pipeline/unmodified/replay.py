"""A stage of an unmodified model, whose neighbours may be on this rank or on others."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from torch import nn

from hvtrain.control.exceptions import headline
from hvtrain.devices.patching import intercepted
from hvtrain.errors import InputError
from hvtrain.internals import (
    VMAP_CALL,
    NormWithStatistics,
    can_count_references,
    editable,
    tensor_tables,
)
from hvtrain.pipeline.batches import call
from hvtrain.pipeline.channels.base import Label
from hvtrain.pipeline.channels.router import Router
from hvtrain.pipeline.layers import LayerStage
from hvtrain.pipeline.partition.placement import Placement
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.stage import Activations, Cut, Stage
from hvtrain.pipeline.tied import TiedWeights
from hvtrain.pipeline.unmodified.blocks import Blocks
from hvtrain.pipeline.unmodified.forward import (
    Forward,
    Handover,
    Leave,
    Setting,
    require_same_state,
)
from hvtrain.pipeline.unmodified.python_state import attributes, changes
from hvtrain.pipeline.unmodified.stale import StaleValues
from hvtrain.randomness import derive_seed, python_seeded
from hvtrain.trace.observer import Crossing
from hvtrain.tree import flatten, order_by_name, unflatten
from hvtrain.weights.slots import all_slots


def replay_stages(placement: Placement, router: Router, tied: TiedWeights) -> dict[int, Stage]:
    if not can_count_references():
        raise InputError(
            "With this PyTorch and Python, hvtrain cannot tell which tensors a model still needs. "
            "Upgrade hvtrain, or keep all stages in one rank under schedule='1f1b'."
        )
    blocks = Blocks(placement.model, placement.partition.entries, self_contained=False)
    layout = placement.layout
    stages = {s: ReplayStage(s, placement, router, tied, blocks) for s in layout.workers}
    for index in placement.partition.keepers & stages.keys():
        stages[index].next_lap = stages[index + layout.worker_count]
    return {**stages}


class ReplayStage(LayerStage):
    next_lap: "ReplayStage | None" = None  # this device's next stage, if this one keeps tensors

    def __init__(
        self, index: int, placement: Placement, router: Router, tied: TiedWeights, blocks: Blocks
    ) -> None:
        super().__init__(index, placement, router, tied)
        self._model = placement.model
        self._blocks = blocks
        self._stages = placement.layout.stages
        holders = placement.partition.holders
        holder_of = placement.layout.holder_of
        self._slots = {
            f"{blocks.names[s.module]}.{s.key}".lstrip("."): s for s in all_slots([self._model])
        }
        self._held = {name for name, slot in self._slots.items() if index in holders[slot.tensor]}
        self._shared = [
            n for n in self._held if len({*map(holder_of, holders[self._slots[n].tensor])}) > 1
        ]
        self._follows_own_stage = index > min(placement.layout.workers)
        self._stale = StaleValues()
        # The values are kept too, so that no other object can take the id of one.
        self._baseline = [
            (module, attributes(module), dict(vars(module))) for module in blocks.glue
        ]

    @contextmanager
    def running(self, current: Pass) -> Iterator[None]:
        with super().running(current), self._blocks.intercepted(current):
            yield

    def _compute(self, microbatch: int, saved: Activations) -> None:
        handover = Handover()
        tensors = dict(saved.kept)
        for _, leaves, label in saved.imports:
            handover = label.note
            tensors |= zip(handover.numbers, leaves, strict=True)
        received = {}
        for number, tensor in tensors.items():
            if saved.recompute:  # the second run needs it as it was
                received[number] = tensor.clone()
            elif tensor.requires_grad:
                received[number] = editable(tensor)
            else:
                received[number] = tensor.detach()
        device = self.worker.device.torch_device
        arrive = partial(self.seed, microbatch)
        weights = {name: slot.tensor for name, slot in self._slots.items()}
        setting = Setting(
            self.index,
            self._stages,
            device,
            self._blocks,
            weights,
            self._held,
            arrive,
            self._state,
            self._stale,
            repeats_blocks=self._follows_own_stage or self._recomputes,
            keeps=self.next_lap is not None,
        )
        forward = Forward(setting, handover, received)
        del received
        output = self._call_model(forward, microbatch)
        if forward.sent is None:
            with self._blocks.compiling():
                target = self.upload("target", microbatch)
                saved.start_from(self.current.loss(microbatch, output, target))
            return
        handover, sent = forward.sent
        if saved.note is None and self.next_lap is not None:
            self.next_lap.saved[microbatch].kept = forward.kept
        if saved.note is not None:  # a recomputation, whose outputs must be those that were sent
            require_same_state(forward, saved.note.state, handover.state)
            if saved.note.numbers != handover.numbers:
                raise forward.refusal("forward() keeps other tensors when it is recomputed")
        saved.note = handover._replace(entries=[])
        structure = flatten(dict(zip(handover.numbers, sent, strict=True)))[1]
        label = Label("tensor", structure, None, [t.requires_grad for t in sent], handover)
        saved.exports = [
            Cut(Crossing(self.index, self.index + 1, microbatch, "forward"), sent, label)
        ]

    def _call_model(self, forward: Forward, microbatch: int) -> Any:
        current = self.current
        output = None
        shared = {name: self._slots[name].tensor for name in self._shared}
        for name, tensor in shared.items():
            forward.watch(tensor, f"'{name}', which another rank holds too")
        with ExitStack() as stack:
            # Every stage runs the same Python code, and must draw the same numbers in it.
            stack.enter_context(python_seeded(derive_seed(*current.seed, microbatch)))
            stack.enter_context(current.observer.inside(""))
            stack.enter_context(current.precision.autocast(self.worker.device.torch_device.type))
            if self._follows_own_stage:
                stack.enter_context(self._earlier_blocks_kept(forward))
            stack.callback(setattr, self._blocks, "follower", None)
            stack.enter_context(intercepted(*VMAP_CALL, forward.call_as_one))
            inputs = self._inputs(forward, microbatch)
            self._blocks.follower = forward
            with suppress(Leave):
                with _refusing_failed_skips(forward), forward:
                    output = call(self._model, inputs)
                if forward.sent is not None:
                    raise forward.refusal(
                        "forward() catches every exception, and so cannot be left"
                    )
                del inputs
                forward.enter(self._stages - 1)  # if it returned early, only its output goes on
        self._stale.leave()
        forward.require_unedited()
        for name, tensor in shared.items():
            module = self._slots[name].module
            keeps_statistics = isinstance(module, NormWithStatistics) and module.training
            if self._slots[name].tensor is not tensor or (keeps_statistics and "running" in name):
                raise forward.refusal(f"forward() updates '{name}', which another rank holds too")
        return output

    def _inputs(self, forward: Forward, microbatch: int) -> Any:
        """Later stages get their tensors from the first, so all work on the same ones."""
        if self.index == 0:
            inputs = self.current.precision.cast_inputs(self.upload("inputs", microbatch))
            self.seed(microbatch)
        else:
            inputs = self.current.microbatches[microbatch].inputs
        tensors, structure = flatten(inputs)
        order = order_by_name(structure)  # a collator may loop over a set of keys
        given = forward.pass_through("the inputs", [tensors[number] for number in order])
        if len(given) != len(tensors):
            raise InputError("The ranks of one replica must read the same batches.")
        for number, tensor in zip(order, given, strict=True):
            tensors[number] = tensor
        return unflatten(tensors, structure)

    @contextmanager
    def _earlier_blocks_kept(self, forward: Forward) -> Iterator[None]:
        """An earlier stage of this rank has really run them, perhaps for later micro-batches.

        Only what a block sets itself is put back. What `forward` sets around it must stand, as
        when it switches the block's adapters off and on again.
        """
        replaced: list[tuple[dict[str, Any], str, Any]] = []

        @contextmanager
        def noting_changes(block: nn.Module) -> Iterator[None]:
            tables = []
            for module in block.modules():
                tables += [vars(module), tensor_tables(module)[1]]
            copies = [dict(table) for table in tables]
            try:
                yield
            finally:
                for table, before in zip(tables, copies, strict=True):
                    for key, value in before.items():
                        if key not in table or table[key] is not value:
                            replaced.append((table, key, value))

        forward.around_earlier_block = noting_changes
        try:
            yield
        finally:
            for table, key, value in reversed(replaced):
                table[key] = value

    def _state(self) -> dict[str, Any]:
        names = self._blocks.names
        return {
            f"{names[module]}.{key}".lstrip("."): state
            for module, since, _ in self._baseline
            for key, state in changes(module, since).items()
        }


@contextmanager
def _refusing_failed_skips(forward: Forward) -> Iterator[None]:
    """The earlier stages got through this part, so a failure in it is of the placeholders."""
    try:
        yield
    except Exception as error:
        if not forward.reading:
            raise
        if isinstance(error, InputError):
            forward.require_same_state_so_far()  # that would be the cause of another path
            raise
        raise forward.refusal(
            "outside its blocks, forward() runs code that cannot be skipped, such as TorchScript "
            f"or an extension ({headline(error)})"
        ) from error
