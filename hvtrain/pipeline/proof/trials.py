"""The runs that the questions compare: the whole forward, and the pipeline. They leave no mark."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hvtrain.control.exceptions import ends_the_job, is_out_of_memory, own_error
from hvtrain.devices.base import Device
from hvtrain.pipeline.batches import Microbatch, call
from hvtrain.pipeline.cutting import Cutting, Span
from hvtrain.pipeline.label_counts import LabelCounts, loss_in
from hvtrain.pipeline.outputs import sum_of
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.proof.choices import Choices
from hvtrain.pipeline.proof.compare import tolerance_for
from hvtrain.pipeline.proof.lending import Lending, layers_of, modules_of
from hvtrain.pipeline.proof.marks import Marker, digest_of, state_of
from hvtrain.pipeline.proof.objective import Differentiation, Objective
from hvtrain.pipeline.proof.results import Failed, Result, Run, Split, described, read, sampled
from hvtrain.pipeline.proof.steady import (
    CannotRun,
    Conditions,
    NeedsOtherRanks,
    NoMemory,
    Steady,
    under,
)
from hvtrain.pipeline.proof.whole import Whole
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.unmodified.caches import caches_off, configs_of
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.readout import Readout
from hvtrain.tree import flatten, map_tensors
from hvtrain.weights.levels import OptLevel, widen
from hvtrain.weights.saved import Saved

_NO_MEMORY = "no memory"


class _Request(NamedTuple):
    """For a pass of the pipeline. It is JSON, since all ranks of the replica take part."""

    conditions: dict[str, Any]
    indices: Sequence[int] = ()  # of the batch's own micro-batches
    pieces: Sequence[list[Span]] = ()  # or the examples of other ones
    marked: bool = False
    with_loss: bool = False


class Trials:
    """All ranks of a replica make one together. The prover runs trials, and the others `serve`.

    `first_states` are the modules' attributes as this rank had them before any pass.
    """

    def __init__(
        self,
        model: SplitModel,
        cutting: Cutting,
        objective: Objective | None,
        first_states: dict[nn.Module, dict[str, str]],
    ) -> None:
        self.model = model
        self.objective = objective
        self.modules = modules_of(model)
        self.named = {name: module for module, name in self.modules.items()}
        self._comparable = {m: n for m, n in self.modules.items() if m not in model.slices.inner}
        self.saved = save(model, cutting.parts, objective)
        self.lending = Lending(model, self.modules)
        self._cutting = cutting
        # Or the proof would need the memory that the steps save.
        self._defers_logits = objective is None or objective.loss_fn is None
        self._first_states = first_states
        self._attributes: dict[tuple[nn.Module, str], Any] = {}  # those borrowed from other ranks

    @property
    def _device(self) -> Device:
        """The last stage's, on the prover. Any other rank gets one of its own."""
        workers = self.model.layout.workers
        return workers[max(workers)].device

    @property
    def _differentiation(self) -> Differentiation:
        assert self.objective is not None
        return Differentiation(self.objective, self._device, self._raise_unless_survivable)

    def serve(self) -> None:
        """On the other ranks, until the prover has done."""
        self.lending.serve(lambda request: self._pass(_Request(*request)), self._look_up)

    def whole(
        self,
        parts: Sequence[Microbatch],
        conditions: Conditions,
        *,
        with_loss: bool = False,
        by_layers: bool = True,
        marked: bool = False,
        guide: Sequence[Tensor | None] = (),
    ) -> Run:
        """The uncut model on each of `parts`. `by_layers` calls a sequence's layers in turn."""
        with self.model.slices.set_aside():
            return self._whole(parts, conditions, with_loss, by_layers, marked, guide)

    def _whole(
        self,
        parts: Sequence[Microbatch],
        conditions: Conditions,
        with_loss: bool,
        by_layers: bool,
        marked: bool,
        guide: Sequence[Tensor | None],
    ) -> Run:
        run = Run()
        whole = Whole(self.model, self.modules, self.lending, conditions)
        marker = Marker(self._comparable, lambda: (0, len(run.results)))

        def before_write(tensor: Tensor) -> None:
            self.saved.before_write(tensor)
            whole.note_write(tensor)

        choices = Choices(pinned=conditions.pinned, guide=guide)
        device = whole.device
        steady = Steady(conditions, choices, before_write)
        precision = OptLevel() if conditions.in_float32 else self.model.precision
        with ExitStack() as stack:
            stack.enter_context(self._leaving_no_mark(conditions))
            stack.enter_context(caches_off(configs_of(self.model.model)))
            stack.enter_context(device.use(device.current_stream()))
            if self._defers_logits:
                stack.enter_context(self.model.head.deferring(lambda: {}))
            if marked:
                stack.enter_context(marker.attached())
            stack.enter_context(torch.set_grad_enabled(with_loss))
            for (module, key), value in self._attributes.items():
                vars(module)[key] = map_tensors(device.upload, value)
            for part in parts:
                self.model.mesh.progress.at("proof")
                inputs = map_tensors(lambda tensor: device.upload(tensor.detach()), part.inputs)
                if conditions.in_float32:
                    inputs = map_tensors(widen, inputs)
                counts = LabelCounts(self.model.model)
                with ExitStack() as calling:
                    calling.enter_context(torch.compiler.set_stance("force_eager"))
                    calling.enter_context(precision.autocast(device.torch_device.type))
                    for context in (counts.watching(), whole.calling(), steady, whole):
                        calling.enter_context(context)
                    output = self._call(inputs, precision, by_layers)
                run.model_drew |= not run.loss_drew and self.saved.has_drawn()
                result = read(sampled(output, part.examples), self._device)
                if with_loss:
                    target = map_tensors(lambda tensor: device.upload(tensor.detach()), part.target)
                    part = part._replace(target=target)
                    modes = [steady, whole]
                    self._differentiation.add_to(
                        result, precision.cast_outputs(output), part, modes
                    )
                    run.loss_drew |= self.saved.has_drawn()
                if (labels := counts.take(part.inputs, output)) is not None:
                    result.labels = float(labels)
                result.picks = choices.picks
                choices.picks = []
                run.results.append(result)
                del output, inputs
            run.tolerance = tolerance_for(whole.dtypes, device.torch_device, self.modules)
            run.largest = whole.largest
            run.picked_among = choices.among
            run.has_tied = choices.has_tied()
            run.marks = marker.read()
            run.changed_batch = self.saved.batch_has_changed()
        return run

    def split(self, indices: list[int], conditions: Conditions, *, marked: bool = False) -> Split:
        """The pipeline on these of the batch's micro-batches."""
        return self._ask_for_pass(_Request(asdict(conditions), indices=indices, marked=marked))

    def piped(self, pieces: list[list[Span]], conditions: Conditions) -> Run:
        """In the place of `whole`, where that cannot run. Each piece is made one micro-batch."""
        request = _Request(asdict(conditions), pieces=pieces, with_loss=self.objective is not None)
        return self._ask_for_pass(request).run

    def borrow_inputs(self, indices: list[int]) -> list[Microbatch]:
        """These micro-batches with the first stage's inputs, which are those that count."""
        first = self.model.layout.rank_of(0, self.model.mesh.rank)
        parts = [self._cutting.parts[index] for index in indices]
        if first == self.model.mesh.rank:
            return parts
        return [
            part._replace(inputs=self.lending.fetch_value(first, ["inputs", index]))
            for index, part in zip(indices, parts, strict=True)
        ]

    def borrow_attribute(self, rank: int, name: str, key: str) -> None:
        """From now on, `whole` begins with that rank's value, unless that cannot be sent."""
        module = self.named[name]
        if self._first_states.get(module, {}).get(key) != state_of(module).get(key):
            return  # this rank has changed it too, so the other's is no more the model's than ours
        with suppress(LookupError):
            self._attributes[module, key] = self.lending.fetch_value(rank, ["attribute", name, key])

    def is_fatal(self, error: Exception) -> bool:
        """Whether a device or a peer is lost."""
        progress = self.model.mesh.progress
        if isinstance(error, NeedsOtherRanks):  # a collective that is refused has waited for no one
            progress.at("proof")
        return progress.waiting_in is not None or ends_the_job(error, progress.position)

    def _look_up(self, request: list[Any]) -> Any:
        if request[0] == "inputs":
            return self._cutting.parts[request[1]].inputs
        _, name, key = request
        return vars(self.named[name])[key]

    def _ask_for_pass(self, request: _Request) -> Split:
        self.lending.ask_all(request)
        split, problems = self._pass(request)
        if _NO_MEMORY in problems:
            raise NoMemory
        if problems:
            raise Failed(problems[0])
        return split

    def _pass(self, request: _Request) -> tuple[Split, list[str]]:
        """Every rank of the replica calls this."""
        model = self.model
        progress = model.mesh.progress
        conditions = Conditions(**request.conditions)
        parts = [self._cutting.parts[index] for index in request.indices]
        parts += [self._cutting.take(spans) for spans in request.pieces]
        results = []
        counts = LabelCounts(model.model)

        def keep(index: int, output: Any, target: Any) -> None:
            result = sampled(output, parts[index].examples)
            if request.pieces:
                self._weigh(result, output, parts[index]._replace(target=target), counts, request)
            results.append(result)

        def position() -> tuple[int, int]:
            return progress.position.stage or 0, progress.position.microbatch or 0

        marker = Marker(self._comparable, position)
        readout = Readout()
        probes = BoundaryProbes(readout)
        choices = Choices(pinned=conditions.pinned)
        with ExitStack() as stack:
            stack.enter_context(self._leaving_no_mark(conditions))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            if request.marked:
                stack.enter_context(marker.attached())
            if request.pieces:
                stack.enter_context(counts.watching())
            with Steady(conditions, choices, self.saved.before_write):
                current = Pass([parts], keep, model.precision, (0, 0, 0), probes)
                current.defers_logits = self._defers_logits
                failure = model.run(current)
            changed_batch = self.saved.batch_has_changed()
        progress.at("proof")
        readout.fetch()
        problem = None
        if error := own_error(failure):
            problem = described(error)
            if is_out_of_memory(error) or isinstance(error, NoMemory):
                problem = _NO_MEMORY
        elif probes.mismatches():
            problem = "a transfer changed on its way"
        states = {self.modules[module]: state_of(module) for module in marker.finished}
        digest = ""
        if request.marked:
            digest = str([*map(digest_of, flatten([part.inputs for part in parts])[0])])
        # Only a rank itself knows how its stages fared, and the prover needs that of all.
        own = [problem, marker.read(), states, digest, changed_batch, list(choices.among)]
        rows = self.lending.row.gather(own)
        problems, marks, all_states, digests, changes, among = zip(*rows, strict=True)
        run = Run(
            results=[read(result, self._device) for result in results],
            tolerance=self._tolerance_of_pipeline(),
            picked_among={size for sizes in among for size in sizes},
            changed_batch=any(changes),
        )
        split = Split(run, list(marks), list(all_states), len(set(digests)) == 1)
        return split, [problem for problem in problems if problem]

    def _weigh(
        self, result: Result, output: Any, part: Microbatch, counts: LabelCounts, request: _Request
    ) -> None:
        """In a pass of the pipeline, which has no graph to tell what a loss is the mean of."""
        labels = counts.take(part.inputs, output)
        if labels is not None:
            result.labels = float(labels)
        if not request.with_loss:
            return
        assert self.objective is not None
        own_loss = loss_in(output)
        if self.objective.loss_fn is None and own_loss is not None and result.labels is not None:
            result.total = float(sum_of(own_loss, result.labels))
            result.count = result.labels
            return
        with torch.enable_grad():
            leaves = map_tensors(_as_leaf, output)
            self._differentiation.add_to(read(result, self._device), leaves, part)

    def _tolerance_of_pipeline(self) -> float:
        dtypes = {parameter.dtype for parameter in self.model.model.parameters()}
        if self.model.precision.autocast_dtype is not None:
            dtypes.add(self.model.precision.autocast_dtype)
        return tolerance_for(dtypes, self._device.torch_device, self.modules)

    @contextmanager
    def _leaving_no_mark(self, conditions: Conditions) -> Iterator[None]:
        try:
            # A trial's warnings may be about a cut that will never be used.
            with under(conditions, self.modules), warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            self._raise_unless_survivable(error)
            raise Failed(described(error)) from None
        finally:
            self.saved.restore()

    def _raise_unless_survivable(self, error: Exception) -> None:
        if self.is_fatal(error) or isinstance(error, CannotRun):
            raise error
        if is_out_of_memory(error):
            raise NoMemory from None

    def _call(self, inputs: Any, precision: OptLevel, by_layers: bool) -> Any:
        layers = layers_of(self.model)
        if not (by_layers and layers):
            layers = [self.model.model]
        first, *rest = layers
        value = call(first, precision.cast_inputs(inputs))
        for layer in rest:
            value = layer(value)
        return value


def save(model: SplitModel, parts: Sequence[Microbatch], objective: Objective | None) -> Saved:
    """All that a pass over these micro-batches may change."""
    roots = [*modules_of(model), objective and objective.loss_fn]
    devices = [worker.device for worker in model.layout.distinct_workers()]
    return Saved.take(roots, devices, [part[:2] for part in parts])


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.is_floating_point())
