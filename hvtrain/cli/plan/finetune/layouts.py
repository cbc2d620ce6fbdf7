"""What a fine-tune would cost under one layout. Training's own code chooses the split."""

import math
from collections import Counter
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.cli.chrome_trace import MAX_ACTIONS
from hvtrain.cli.plan.finetune.divided import Divided
from hvtrain.cli.plan.finetune.hollow import HollowIn4Bits
from hvtrain.cli.plan.finetune.memory import Load, Usage, least_usage, stored_bytes, usage
from hvtrain.cli.plan.finetune.rehearsal import Call, Notes, rehearse
from hvtrain.comm.backends.base import Backend, Ranks
from hvtrain.comm.mesh import Mesh
from hvtrain.comm.progress import Progress
from hvtrain.control.exceptions import headline
from hvtrain.errors import InputError
from hvtrain.finetune.assembly import pipeline_options
from hvtrain.finetune.data.examples import collate
from hvtrain.finetune.model import (
    build_skeleton,
    can_checkpoint,
    describe_model,
    is_checkpointable,
    require_checkpointing,
)
from hvtrain.finetune.options import FinetuneOptions
from hvtrain.job import Job
from hvtrain.optim.fusing import is_worth_fusing
from hvtrain.pipeline.defaults import FEWEST_TOKENS, USABLE, count_microbatches
from hvtrain.pipeline.options import PipelineOptions, SplitPlan, plan_split
from hvtrain.pipeline.padding.plans import sizes_of
from hvtrain.pipeline.partition.guess import inherit_profile
from hvtrain.pipeline.partition.layout import Layout
from hvtrain.pipeline.partition.split_points import blocks_within_stages
from hvtrain.pipeline.proof.compare import MOST_COLUMNS
from hvtrain.pipeline.schedule.actions import Action, Kind
from hvtrain.pipeline.schedule.timeline import Timeline, simulate
from hvtrain.weights.levels import find_level
from hvtrain.weights.quantised import elements_of, register_scales


class Cards(NamedTuple):
    number: int
    memory: float  # bytes, of each

    @property
    def usable(self) -> float:
        return USABLE * self.memory


class Work(NamedTuple):
    """A stage's floating-point operations for one micro-batch."""

    forward: int
    backward: int
    weight_gradients: int  # which are part of `backward`


class Skeleton:
    """The model on the meta device, with what has been found out about it."""

    def __init__(self, options: FinetuneOptions) -> None:
        precision = options.precision(has_bfloat16=True)
        # One rehearsal serves with checkpoints and without.
        plain = options.model_copy(update={"gradient_checkpointing": False})
        self.model = build_skeleton(plain, precision)
        self.can_checkpoint = can_checkpoint(self.model)
        if options.gradient_checkpointing:
            require_checkpointing(self.model, options)
        self.description = describe_model(self.model, options)
        register_scales(self.model)  # which packs weights that are to have 4 bits
        self.divided = Divided(self.model, options.pipeline_stages, options.tensor_parallel)
        self.level = find_level(precision).for_buffers_of(self.model)
        self.weights = list(self.model.parameters())
        self.stored_bytes = sum(map(stored_bytes, self.weights))
        self.is_fused = is_worth_fusing(self.weights, self.level)
        policy = getattr(self.model, "policy", self.model)  # without DPO's reference
        self.policy_weights = sum(map(elements_of, policy.parameters()))
        self.policy_bytes = sum(map(stored_bytes, policy.parameters()))
        self.layers = max(Counter(map(type, blocks_within_stages(policy, []))).values())
        self.sequences = 1  # in an example
        if options.task == "dpo":
            self.sequences = 2
        self.calls = cache(self._rehearse)
        self._name = options.pretrained_model
        self._plans: dict[Hashable, SplitPlan] = {}

    def split(self, options: FinetuneOptions, cards: Cards) -> SplitPlan:
        """As `hvtrain train` makes it, with a rank for each stage."""
        stages = options.pipeline_stages
        ranks = _ImaginedRanks(stages * options.tensor_parallel)
        mesh = Mesh(ranks, stages, Progress(), options.tensor_parallel)
        wanted = pipeline_options(options, Job(mesh))
        if wanted["microbatches"] is not None:
            wanted["microbatches"] = _in_flight(wanted["microbatches"], options)
        key = stages, cards.memory, repr(wanted | {"sample": None})
        if key not in self._plans:
            on_cpu = PipelineOptions(devices=["cpu"], **wanted)
            with HollowIn4Bits() if options.load_in_4bit else nullcontext():
                self._plans[key] = plan_split(self.model, on_cpu, mesh, cards.memory)
            inherit_profile(self.model, self.model)  # so that it is not profiled again
        return self._plans[key]

    def _rehearse(self, examples: int, length: int) -> list[Call]:
        """At the worst: rows of full length that are all answer, and yet need a padding mask."""
        ids = torch.ones(length, dtype=torch.long)
        batch = collate([[(ids, ids.bool())] * self.sequences] * examples, pad_id=0)
        batch["attention_mask"][..., -1] = 0
        divided = self.divided
        try:
            calls = rehearse(divided.model, divided.slices, self.level, batch)
        except Exception as error:
            raise InputError(
                f"{self._name} cannot be planned, as it does not run on {length:,} tokens without "
                f"its weights ({headline(error)}). Train it without a plan, and raise "
                "pipeline_stages or pipeline_microbatches if it runs out of memory."
            ) from error
        return [Call(divided.original_of[block], notes) for block, notes in calls]


class _ImaginedRanks(Backend):
    """Rank 0 of a job whose ranks all say what it does."""

    def __init__(self, size: int) -> None:
        self.size = size

    def allgather(self, row: Tensor, ranks: Ranks, *, agreed: bool) -> Tensor:
        return row.expand(len(ranks), -1)


@dataclass(frozen=True)
class Estimate:
    """`options` has every key of the layout.

    A split takes long to make, and hardly depends on the number of micro-batches. So while it
    `is_rough`, an estimate has the split of their default number.
    """

    skeleton: Skeleton
    options: FinetuneOptions
    cards: Cards
    is_rough: bool = True

    @cached_property
    def plan(self) -> SplitPlan:
        options = self.options
        if self.is_rough:
            options = options.model_copy(update={"pipeline_microbatches": None})
        return self.skeleton.split(options, self.cards)

    @property
    def layout(self) -> Layout:
        return self.plan.split_model.layout

    @property
    def replicas(self) -> int:
        return self.cards.number // self.options.ranks_of_a_replica

    @cached_property
    def microbatches(self) -> int:
        """In a step of the replica that has the most examples."""
        count = self.options.pipeline_microbatches
        if count is None:
            tokens = self._examples_of_replica * self._tokens_of_example
            count = count_microbatches(tokens, self.plan.microbatches, self.plan.most_tokens)
        return min(count, self._examples_of_replica)

    @property
    def examples(self) -> int:
        """In the largest micro-batch."""
        return math.ceil(self._examples_of_replica / self.microbatches)

    @cached_property
    def work(self) -> list[Work]:
        """For one example."""
        return [
            Work(
                sum(notes.forward.operations for notes in blocks),
                sum(notes.backward.operations for notes in blocks),
                sum(notes.weight_operations for notes in blocks),
            )
            for blocks in self._blocks_by_stage(1)
        ]

    @cached_property
    def duration(self) -> float:
        """Of a step, in the operations that one GPU could do meanwhile."""
        simulated = min(self.microbatches, 2 * self.layout.stages)
        timeline = simulate(self._actions(simulated), self._operations)
        busy = [0.0] * timeline.workers
        for span in timeline.spans:
            busy[span.worker] += span.end - span.start
        # Each further micro-batch takes the time of the busiest GPU.
        total = timeline.makespan + (self.microbatches - simulated) * max(busy) / simulated
        # Dividing a lone micro-batch's backward pass saves less than its transfers cost.
        total = max(total, sum(busy) / simulated)
        examples = self._examples_of_replica / self.microbatches
        return total * max(examples, FEWEST_TOKENS / self._tokens_of_example)

    @cached_property
    def timeline(self) -> Timeline:
        """In units of an average forward pass."""
        _require_size(self.microbatches, self.layout.stages)
        unit = sum(work.forward for work in self.work) / len(self.work)
        return simulate(self._actions(self.microbatches), lambda a: self._operations(a) / unit)

    @cached_property
    def least_bytes(self) -> int:
        """A quick lower bound on the fullest GPU's, from a rehearsal with one example."""
        usages = map(least_usage, self._loads(1))
        return max(u.total + (self.examples - 1) * (u.total - u.weights - u.state) for u in usages)

    @cached_property
    def usages(self) -> list[Usage]:
        """Of each of a replica's GPUs."""
        return [usage(load) for load in self._loads(self.examples)]

    @property
    def most_bytes(self) -> int:
        return max(own.total for own in self.usages)

    def may_fit(self) -> bool:
        room = self.cards.usable
        if self.skeleton.stored_bytes > room * self.options.ranks_of_a_replica:
            return False  # without the time that a split takes
        return self.least_bytes <= room

    def fits(self) -> bool:
        return self.may_fit() and self.most_bytes <= self.cards.usable

    def worker_of(self, stage: int) -> int:
        return self.layout.schedule.worker_of(stage, self.layout.worker_count)

    @property
    def _examples_of_replica(self) -> int:
        return math.ceil(self.options.batch_size / self.replicas)

    @property
    def _tokens_of_example(self) -> int:
        return self.skeleton.sequences * self.options.max_length

    def _actions(self, microbatches: int) -> list[list[Action]]:
        layout = self.layout
        return layout.schedule.build(layout.worker_count, layout.stages, microbatches)

    def _operations(self, action: Action) -> float:
        work = self.work[action.stage]
        put_off = min(work.weight_gradients, work.backward)
        if action.kind is Kind.FORWARD:
            return work.forward
        if action.kind is Kind.WEIGHT_GRADIENT:
            return put_off
        operations = work.backward
        if action.kind is Kind.INPUT_GRADIENT:
            operations -= put_off
        if action.stage in self.layout.recomputed and work.backward:
            operations += work.forward
        return operations

    def _blocks_by_stage(self, examples: int) -> list[list[Notes]]:
        """A block that is cut inside counts for the stage in which it begins."""
        entries = self.plan.partition.entries
        stages: list[list[Notes]] = [[] for _ in range(self.layout.stages)]
        stage = 0
        for block, notes in self.skeleton.calls(examples, self.options.max_length):
            stage = _stage_on_entering(block, stage, entries)
            if self.options.gradient_checkpointing and is_checkpointable(block):
                notes = notes.checkpointed
            stages[stage].append(notes)
        return stages

    def _proof_samples(self, examples: int) -> list[int]:
        """It compares halves of two micro-batches, or two examples, with their join."""
        results = 2 * self.skeleton.layers  # of the attention and of the MLP
        if self.options.lora_rank is not None:
            results *= 2
        columns = min(sizes_of(self.skeleton.model).width, MOST_COLUMNS)
        tokens = max(examples, 2) * self._tokens_of_example
        return [tokens * columns * torch.float32.itemsize] * results

    def _loads(self, examples: int) -> list[Load]:
        layout = self.layout
        options = self.options
        blocks = self._blocks_by_stage(examples)
        holders = self.plan.partition.holders
        workers = [self.worker_of(stage) for stage in range(layout.stages)]
        held: list[list[Tensor]] = [[] for _ in range(layout.worker_count)]
        shared: list[list[Tensor]] = [[] for _ in range(layout.worker_count)]
        for weight in self.skeleton.weights:
            owners = {workers[stage] for stage in holders[weight]}
            for worker in owners:
                part = self.skeleton.divided.part_of[weight]
                held[worker].append(part)
                if self.replicas > 1 or len(owners) > 1:
                    shared[worker].append(part)
        shares = 1
        if options.shard_optimizer:
            shares = self.replicas
        is_split = layout.stages > 1 or options.tensor_parallel > 1
        loads = []
        for worker, actions in enumerate(self._actions(_in_flight(self.microbatches, options))):
            load = Load(
                weights=held[worker],
                stages={s: own for s, own in enumerate(blocks) if workers[s] == worker},
                actions=actions,
                last_stage=layout.stages - 1,
                recomputed=layout.recomputed,
                shares=shares,
                is_offloaded=options.offload_optimizer,
                is_fused=self.skeleton.is_fused,
                shared=shared[worker],
                proves=worker == workers[-1] and (is_split or self.microbatches > 1),
                proof_samples=self._proof_samples(examples),
                tensor_ranks=options.tensor_parallel,
                all_blocks=[
                    notes for _, notes in self.skeleton.calls(examples, options.max_length)
                ],
            )
            loads.append(load)
        return loads


def _in_flight(microbatches: int, options: FinetuneOptions) -> int:
    """As many as it takes to fill the pipeline. Only under gpipe would more take more memory."""
    if options.pipeline_schedule != "gpipe":
        return min(microbatches, 2 * options.pipeline_stages)
    _require_size(microbatches, options.pipeline_stages)
    return microbatches


def _require_size(microbatches: int, stages: int) -> None:
    if microbatches * stages > MAX_ACTIONS:
        raise InputError(
            f"{microbatches:,} micro-batches on {stages} stages pass the limit of {MAX_ACTIONS:,} "
            "forward passes a plan. Lower batch_size or pipeline_microbatches."
        )


def _stage_on_entering(block: nn.Module, stage: int, entries: dict[nn.Module, list[int]]) -> int:
    """`stage` is that of the block before."""
    listed = entries.get(block, [stage])
    return next((later for later in listed if later >= stage), stage)
