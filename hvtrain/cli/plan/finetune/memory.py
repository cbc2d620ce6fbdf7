"""What one GPU allocates in training, in the order in which the Trainer does.

The default stream has the weights, their masters, the gradients and the proof. The worker's stream
has the passes and the update, and so also the optimizer's state.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.cli.plan.finetune.allocator import Allocator, Block
from hvtrain.cli.plan.finetune.rehearsal import Notes, Pass
from hvtrain.devices.cuda import CudaDevice
from hvtrain.optim.buckets import BUCKET_BYTES, SCATTERED_ELEMENTS
from hvtrain.pipeline.schedule.actions import Action, Kind
from hvtrain.pipeline.schedule.timeline import CHANGE_IN_FLIGHT
from hvtrain.weights.levels import HALF_TYPES
from hvtrain.weights.quantised import is_4bit

_WIDE = 4  # bytes, of a master weight, its gradient, or one of AdamW's two moments
_WORKSPACE = 32 * 2**20  # cuBLAS's, for each thread and stream, on the cards where it is largest
_CHANNEL = 22 * 2**20  # what a receiving stream reserves at the least
_PROOF_TENSORS = 3  # large ones, that a pass without gradients holds at once


class Usage(NamedTuple):
    """In bytes."""

    weights: int
    state: int  # gradients, master weights and the optimizer's moments
    total: int  # all that PyTorch reserves
    on_host: int  # of an offloaded optimizer


@dataclass(frozen=True)
class Load:
    """What one GPU is given to do."""

    weights: list[Tensor]
    stages: dict[int, list[Notes]]  # its own, each with its blocks
    actions: list[Action]
    last_stage: int  # of the whole model
    recomputed: Collection[int]
    shares: int  # into which the optimizer is sharded
    is_offloaded: bool
    is_fused: bool
    shared: list[Tensor]  # those of the weights that other ranks hold too
    proves: bool
    proof_samples: list[int]  # the bytes that it keeps of each term of the residual stream
    tensor_ranks: int  # among which `weights` and the blocks' work are divided already
    all_blocks: Sequence[Notes]  # of the whole model, without checkpoints

    @property
    def trained(self) -> list[Tensor]:
        return [weight for weight in self.weights if weight.requires_grad]

    def share_of(self, weight: Tensor) -> int:
        """The bytes of this replica's part of it in float32."""
        return _WIDE * -(-weight.numel() // self.shares)

    def master_of(self, weight: Tensor) -> int:
        if weight.dtype in HALF_TYPES and not self.is_offloaded:
            return self.share_of(weight)
        return 0


def stored_bytes(weight: Any) -> int:
    if is_4bit(weight):
        return weight.nbytes + weight.quant_state.absmax.nbytes
    return weight.nbytes


def least_usage(load: Load) -> Usage:
    """Only what must exist at one time. It is quick, and `usage` is never below it."""
    weights = sum(map(stored_bytes, load.weights))
    state = sum(weight.nbytes + 2 * load.master_of(weight) for weight in load.trained)
    shares = sum(map(load.share_of, load.trained))
    on_host = 0
    if load.is_offloaded:
        on_host = 4 * shares
    else:
        state += 2 * shares
    kept = {
        stage: sum(sum(notes.kept_sizes) for notes in own) for stage, own in load.stages.items()
    }
    recomputed = max((kept[stage] for stage in kept if stage in load.recomputed), default=0)
    changes = (
        CHANGE_IN_FLIGHT.get(kind, 0) * kept[stage]
        for kind, stage, _ in load.actions
        if stage not in load.recomputed
    )
    activations = max(accumulate(changes, initial=0)) + recomputed
    return Usage(weights, state, weights + state + activations, on_host)


def usage(load: Load) -> Usage:
    total = _on_default_stream(load) + _Worker(load).reserved() + _on_copy_streams(load)
    return least_usage(load)._replace(total=total)


def _on_default_stream(load: Load) -> int:
    allocator = Allocator()
    is_split = load.last_stage > 0
    if is_split and 0 in load.stages:  # rank 0 runs the model once, to see how to split it
        allocator.allocate(_WORKSPACE)
    for weight in load.weights:
        allocator.allocate(stored_bytes(weight))
    # NCCL is warmed up with the largest sum.
    if sizes := [weight.numel() for weight in load.shared if weight.requires_grad]:
        largest = _WIDE * min(sum(sizes), BUCKET_BYTES // 2 + max(sizes))
        if load.shares > 1:
            allocator.use_briefly(largest, largest, largest)
        else:
            allocator.use_briefly(largest)
    for weight in load.trained:
        allocator.allocate(load.master_of(weight))
    buckets = _in_buckets(load)
    for bucket in buckets:
        allocator.allocate(sum(weight.nbytes for weight in bucket))
    for bucket in buckets:
        allocator.allocate(sum(map(load.master_of, bucket)))
    _check_weights(load, allocator)
    if load.proves:
        _prove(load, allocator)
    allocator.use_briefly(
        max((_copied_to_save(load, weight) for weight in load.weights), default=0)
    )
    return allocator.reserved


def _check_weights(load: Load, allocator: Allocator) -> None:
    """Those with masters are checked for edits, and shared ones for drift, in joined pieces."""
    for_edits = [weight.nbytes for weight in load.trained if load.master_of(weight)]
    for_drift = []
    for weight in load.shared:
        if weight.requires_grad and load.shares == 1:
            for_drift.append(load.master_of(weight))
        for_drift.append(weight.nbytes)
    for sizes in (for_edits, for_drift):
        joined = 0
        for size in sizes:
            if size < CudaDevice.launch_bytes:
                joined += size
            if joined >= CudaDevice.launch_bytes:
                allocator.use_briefly(joined)
                joined = 0
        allocator.use_briefly(joined)


def _copied_to_save(load: Load, weight: Tensor) -> int:
    """A checkpoint holds a weight whole and in float32. A master is first compared with it."""
    if weight.requires_grad and load.shares > 1:
        return _WIDE * weight.numel()
    if weight.dtype not in HALF_TYPES or (weight.requires_grad and load.is_offloaded):
        return 0
    if weight.requires_grad:
        return weight.nbytes
    return _WIDE * weight.numel()


def _take_workspaces(allocator: Allocator) -> None:
    allocator.allocate(_WORKSPACE)
    allocator.allocate(_WORKSPACE)  # autograd's thread has its own


def _in_buckets(load: Load) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = [[]]
    size = 0
    for weight in reversed(load.trained):
        if load.shares > 1 and weight.numel() >= SCATTERED_ELEMENTS:
            buckets.insert(-1, [weight])
            continue
        if size >= BUCKET_BYTES:
            buckets.append([])
            size = 0
        buckets[-1].append(weight)
        size += weight.nbytes
    return buckets


def _prove(load: Load, allocator: Allocator) -> None:
    """The whole model runs on a micro-batch in float32, with one weight at a time."""
    allocator.allocate(_WORKSPACE)
    is_batch_cut = any(action.microbatch for action in load.actions)
    if is_batch_cut:  # only then does it run a backward pass, whose thread has its own
        allocator.allocate(_WORKSPACE)
    widened = max((_WIDE * w.numel() for w in load.weights if w.dtype in HALF_TYPES), default=0)
    growth = 1
    if widened:
        growth = 2
    for size in load.proof_samples:
        allocator.allocate(size)
    # It keeps only some of a block's tensors, but they are twice as large.
    of_block = max((notes.kept_sizes for notes in load.all_blocks[:-1]), key=sum)
    of_loss = [*load.all_blocks[-1].kept_sizes, *_passing_sizes(load.all_blocks)]
    sizes = [widened, *(growth * size for size in of_loss)]
    if is_batch_cut:
        allocator.use_briefly(*(size * load.tensor_ranks for size in of_block))
    allocator.use_briefly(*(size * load.tensor_ranks for size in sizes))


def _passing_sizes(blocks: Sequence[Notes]) -> list[int]:
    """The largest that any block makes, which may be a reference model's whole logits."""
    distinct = {id(notes): notes for notes in blocks}.values()
    sizes = sorted(size for notes in distinct for _, size in notes.forward.changes)
    return sizes[-_PROOF_TENSORS:]


def _on_copy_streams(load: Load) -> int:
    """Each receives into a buffer while the worker still reads the one before."""
    total = 0
    for stage, blocks in load.stages.items():
        neighbours = (stage > 0) + (stage < load.last_stage)
        total += neighbours * max(_CHANNEL, 2 * sum(_crossing(blocks)))
    return total


def _crossing(blocks: list[Notes]) -> list[int]:
    """The tensors at a cut: a block's inputs, and the embeddings, which `forward` still names."""
    sizes = max((notes.input_sizes for notes in blocks), key=sum, default=[])
    return [*sizes, *sizes[:1]]


class _Worker:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._allocator = Allocator()
        # For each stage and micro-batch in flight: by block, and then by tensor.
        self._live: dict[tuple[int, int], list[dict[int, Block]]] = {}
        self._others: dict[tuple[int, int], list[Block]] = {}

    def reserved(self) -> int:
        _take_workspaces(self._allocator)
        self._step()
        if not self._load.is_offloaded and self._load.trained:
            self._first_update()
            self._step()  # the moments now lie where activations did
        return self._allocator.reserved

    def _step(self) -> None:
        for kind, stage, microbatch in _until_steady(self._load.actions):
            key = stage, microbatch
            if kind is Kind.FORWARD:
                self._forward(key)
            elif kind is Kind.BACKWARD or (kind is Kind.WEIGHT_GRADIENT and stage == 0):
                self._backward(key, keeps_graph=False)
                self._drop(key)
            elif kind is Kind.WEIGHT_GRADIENT:
                self._drop(key)
            elif stage > 0:  # the first stage has no input, and puts everything off
                self._backward(key, keeps_graph=True)
        for key in list(self._others):
            self._drop(key)

    def _forward(self, key: tuple[int, int]) -> None:
        stage, _ = key
        sizes = _crossing(self._load.stages[stage])
        self._others[key] = []
        if stage > 0:
            self._others[key] += map(self._allocator.allocate, sizes)
        if stage not in self._load.recomputed:
            self._compute(key)

    def _compute(self, key: tuple[int, int]) -> None:
        stage, _ = key
        blocks = self._load.stages[stage]
        self._live[key] = [{} for _ in blocks]
        for notes, live in zip(blocks, self._live[key], strict=True):
            self._play(notes.forward, live)
        if stage < self._load.last_stage:  # its outputs stay, and a packed copy is sent
            sizes = _crossing(blocks)
            self._others[key] += map(self._allocator.allocate, sizes[:1])
            self._allocator.use_briefly(sum(sizes))

    def _backward(self, key: tuple[int, int], *, keeps_graph: bool) -> None:
        stage, _ = key
        if key not in self._live:
            self._compute(key)
        blocks = self._load.stages[stage]
        for notes, live in reversed(list(zip(blocks, self._live[key], strict=True))):
            if keeps_graph:
                self._play(notes.backward, {})
                self._others[key] += map(self._allocator.allocate, notes.gradient_sizes)
            else:
                self._play(notes.backward, live)

    def _play(self, one: Pass, live: dict[int, Block]) -> None:
        for tensor, size in one.changes:
            if size:
                live[tensor] = self._allocator.allocate(size)
            elif tensor in live:
                self._allocator.release(live.pop(tensor))

    def _drop(self, key: tuple[int, int]) -> None:
        left = [block for live in self._live.pop(key, ()) for block in live.values()]
        for block in (*left, *self._others.pop(key)):
            self._allocator.release(block)

    def _first_update(self) -> None:
        load = self._load
        allocator = self._allocator
        master = max(map(load.master_of, load.trained))
        allocator.use_briefly(master // 4, master)  # each is compared with its weight
        shares = [load.share_of(weight) for weight in load.trained]
        for size in shares:
            allocator.allocate(size)
            allocator.allocate(size)
        if not load.is_fused:
            allocator.use_briefly(*shares)
        if load.shares > 1:
            gathered = max(weight.nbytes for weight in load.trained)
            allocator.use_briefly(gathered // load.shares, gathered)


def _until_steady(actions: list[Action]) -> list[Action]:
    """After the most are in flight and two more have left, the rest is more of the same."""
    changes = [CHANGE_IN_FLIGHT.get(action.kind, 0) for action in actions]
    in_flight = list(accumulate(changes))
    peak = in_flight.index(max(in_flight))
    ends = [index for index in range(peak, len(actions)) if changes[index] < 0]
    stages = len({action.stage for action in actions})
    return actions[: ends[: 2 * stages][-1] + 1]
