"""The runs that the questions compare: the whole forward, and the pipeline. They leave no mark."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hvtrain.faults.exceptions import ends_the_job, headline, is_out_of_memory, own_error
from hvtrain.optim.levels import OptLevel, widen
from hvtrain.pipeline.batches import Microbatch, call
from hvtrain.pipeline.label_counts import LabelCounts
from hvtrain.pipeline.passes import Pass
from hvtrain.pipeline.proof.choices import Choices
from hvtrain.pipeline.proof.compare import Sample, sample_of, tolerance_for
from hvtrain.pipeline.proof.lending import Lending, layers_of, modules_of
from hvtrain.pipeline.proof.marks import Marker, Marks, digest_of, state_of
from hvtrain.pipeline.proof.saved import Saved
from hvtrain.pipeline.proof.steady import CannotRun, Conditions, Steady, under
from hvtrain.pipeline.proof.whole import Whole, leaf_name
from hvtrain.pipeline.split_model import SplitModel
from hvtrain.pipeline.unmodified.caches import caches_off, configs_of
from hvtrain.trace.boundaries import BoundaryProbes
from hvtrain.trace.readout import Readout
from hvtrain.tree import Structure, flatten, map_tensors, tensor_names, without_objects


@dataclass(frozen=True)
class Term:
    """A micro-batch's part in the loss, which is the sum of the totals over that of the counts."""

    total: Tensor
    count: Tensor | float
    is_pair: bool  # whether the loss function returned the two so


class Objective(NamedTuple):
    term: Callable[[Any, Microbatch], Term]  # from the output, and the micro-batch on its device
    loss_fn: Any  # the user's, or None for the model's own loss


class Failed(Exception):
    """The model, or the loss, has raised an exception in a trial."""


@dataclass
class Result:
    """What one call of the model gave. Its tensors are samples, on the host."""

    examples: int
    structure: Structure
    outputs: dict[str, Sample]
    labels: float | None = None  # how many targets the model's own loss is the mean of
    picks: list[Tensor] = field(default_factory=list)  # see `Choices`
    # The rest is only known where there is an objective.
    total: float | None = None
    count: float | None = None
    is_pair: bool = False
    loss_error: str | None = None
    # For the outputs and the last layers' results: their values, and the gradient of the total.
    gradients: dict[str, tuple[Sample, Sample]] = field(default_factory=dict)
    bypasses_outputs: bool = False  # whether the loss reads more of the model than its output


@dataclass
class Run:
    """Some calls of the model, one after another."""

    results: list[Result] = field(default_factory=list)
    tolerance: float = 0.0
    largest: int = 0  # bytes of one activation
    picked_among: set[int] = field(default_factory=set)  # see `Choices`
    has_tied: bool = False
    model_drew: bool = False  # random numbers, in spite of `Steady`
    loss_drew: bool = False
    changed_batch: bool = False  # an object in the inputs, such as a cache
    marks: Marks = field(default_factory=dict)


class Split(NamedTuple):
    """A pass of the pipeline. The marks and the states are each rank's."""

    results: list[Result]
    marks: list[Marks]
    states: list[dict[str, dict[str, str]]]
    has_same_inputs: bool  # on all ranks; known only if the pass was marked


class Trials:
    """All ranks of a replica make one together. Only the prover calls `whole` and `split`."""

    def __init__(
        self, model: SplitModel, parts: Sequence[Microbatch], objective: Objective | None
    ) -> None:
        self.model, self._parts, self.objective = model, parts, objective
        self.modules = modules_of(model)
        self.saved = save(model, parts, objective)
        self.lending = Lending(model, self.modules)

    def serve(self) -> None:
        """On the other ranks, until the prover has done."""
        self.lending.serve(lambda request: self._pass(*request))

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
        run, whole = Run(), Whole(self.model, self.modules, self.lending, conditions)
        marker = Marker(self.modules, lambda: (0, len(run.results)))

        def before_write(tensor: Tensor) -> None:
            self.saved.before_write(tensor)
            whole.note_write(tensor)

        choices, device = Choices(pinned=conditions.pinned, guide=guide), whole.device
        steady = Steady(conditions, choices, before_write)
        precision = OptLevel() if conditions.in_float32 else self.model.precision
        with ExitStack() as stack:
            stack.enter_context(self._leaving_no_mark(conditions))
            stack.enter_context(caches_off(configs_of(self.model.model)))
            stack.enter_context(device.use(device.current_stream()))
            stack.enter_context(marker.attached() if marked else nullcontext())
            stack.enter_context(torch.set_grad_enabled(with_loss))
            for part in parts:
                self.model.mesh.progress.at("proof")
                inputs = map_tensors(lambda tensor: device.upload(tensor.detach()), part.inputs)
                inputs = map_tensors(widen, inputs) if conditions.in_float32 else inputs
                counts = LabelCounts(self.model.model)
                with ExitStack() as calling:
                    calling.enter_context(torch.compiler.set_stance("force_eager"))
                    calling.enter_context(precision.autocast(device.torch_device.type))
                    for context in (counts.watching(), whole.calling(), steady, whole):
                        calling.enter_context(context)
                    output = self._call(inputs, precision, by_layers)
                run.model_drew |= not run.loss_drew and self.saved.has_drawn()
                result = self._read(_sampled(output, part.examples))
                if with_loss:
                    self._differentiate(result, precision.cast_outputs(output), part, steady, whole)
                    run.loss_drew |= self.saved.has_drawn()
                if (labels := counts.take(part.inputs, output)) is not None:
                    result.labels = float(labels)
                result.picks, choices.picks = choices.picks, []
                run.results.append(result)
                del output, inputs
            run.tolerance = tolerance_for(whole.dtypes, device.torch_device, self.modules)
            run.largest, run.picked_among = whole.largest, choices.among
            run.has_tied, run.marks = choices.has_tied(), marker.read()
            run.changed_batch = self.saved.batch_has_changed()
        return run

    def split(self, indices: list[int], conditions: Conditions, *, marked: bool = False) -> Split:
        """The pipeline on these of the batch's micro-batches."""
        request = [indices, list(asdict(conditions).values()), marked]
        self.lending.ask_all(request)
        split, errors = self._pass(*request)
        if errors:
            raise Failed(errors[0])
        return split

    def is_fatal(self, error: Exception) -> bool:
        """Whether a device or a peer is lost."""
        progress = self.model.mesh.progress
        return progress.waiting_in is not None or ends_the_job(error, progress.position)

    def _pass(self, indices: Any, settings: Any, marked: Any) -> tuple[Split, list[str]]:
        """Every rank of the replica calls this."""
        model, conditions, progress = self.model, Conditions(*settings), self.model.mesh.progress
        parts, results = [self._parts[index] for index in indices], []

        def keep(index: int, output: Any, _: Any) -> None:
            results.append(_sampled(output, parts[index].examples))

        def position() -> tuple[int, int]:
            return progress.position.stage or 0, progress.position.microbatch or 0

        marker, readout = Marker(self.modules, position), Readout()
        probes = BoundaryProbes(readout)
        with ExitStack() as stack:
            stack.enter_context(self._leaving_no_mark(conditions))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(marker.attached() if marked else nullcontext())
            with Steady(conditions, Choices(pinned=conditions.pinned), self.saved.before_write):
                failure = model.run(Pass([parts], keep, model.precision, (0, 0, 0), probes))
        progress.at("proof")
        readout.fetch()
        problem = "a transfer changed on its way" if probes.mismatches() else None
        if error := own_error(failure):
            problem = _described(error)
        states = {self.modules[module]: state_of(module) for module in marker.finished}
        inputs = flatten([part.inputs for part in parts])[0] if marked else []
        own = [problem, marker.read(), states, str([*map(digest_of, inputs)])]
        problems, marks, all_states, digests = zip(*self.lending.row.gather(own), strict=True)
        split = Split([*map(self._read, results)], [*marks], [*all_states], len(set(digests)) == 1)
        return split, [problem for problem in problems if problem]

    @contextmanager
    def _leaving_no_mark(self, conditions: Conditions) -> Iterator[None]:
        try:
            # A trial's warnings may be about a cut that will never be used.
            with under(conditions, self.modules), warnings.catch_warnings(action="ignore"):
                yield
        except Exception as error:
            self._raise_unless_survivable(error)
            raise Failed(_described(error)) from None
        finally:
            self.saved.restore()

    def _raise_unless_survivable(self, error: Exception) -> None:
        if self.is_fatal(error) or isinstance(error, CannotRun):
            raise error
        if is_out_of_memory(error):
            raise CannotRun("there is not enough memory") from None

    def _call(self, inputs: Any, precision: OptLevel, by_layers: bool) -> Any:
        layers = layers_of(self.model) if by_layers else []
        first, *rest = layers or [self.model.model]
        value = call(first, precision.cast_inputs(inputs))
        for layer in rest:
            value = layer(value)
        return value

    def _differentiate(
        self, result: Result, output: Any, part: Microbatch, steady: Steady, whole: Whole
    ) -> None:
        assert self.objective is not None
        target = map_tensors(lambda tensor: whole.device.upload(tensor.detach()), part.target)
        tensors, structure = flatten(output)
        subjects = dict(zip(tensor_names(structure, "output"), tensors, strict=True))
        nodes = {tensor.grad_fn for tensor in tensors}
        try:
            with steady, whole:
                term = self.objective.term(output, part._replace(target=target))
        except Exception as error:
            self._raise_unless_survivable(error)
            result.loss_error = _described(error)
            return
        result.total, result.count = float(term.total.detach()), float(term.count)
        result.is_pair = term.is_pair
        result.bypasses_outputs = bool(_leaves_of(term.total, nodes))
        subjects |= _leaves_of(term.total, set())
        subjects = {name: tensor for name, tensor in subjects.items() if tensor.requires_grad}
        if not subjects or not term.total.requires_grad:
            return
        try:
            gradients = torch.autograd.grad(term.total, [*subjects.values()], allow_unused=True)
        except Exception as error:  # a checkpointed block would run again, without its weights
            self._raise_unless_survivable(error)
            return
        for (name, tensor), gradient in zip(subjects.items(), gradients, strict=True):
            if gradient is not None:
                values = result.outputs.get(name) or self._on_host(sample_of(tensor))
                result.gradients[name] = values, self._on_host(sample_of(gradient))

    def _read(self, result: Result) -> Result:
        result.outputs = {name: self._on_host(sample) for name, sample in result.outputs.items()}
        return result

    def _on_host(self, sample: Sample) -> Sample:
        device = self.model.layout.workers[self.model.layout.stages - 1].device
        return sample._replace(values=device.read(widen(sample.values)))


def save(model: SplitModel, parts: Sequence[Microbatch], objective: Objective | None) -> Saved:
    """All that a pass over these micro-batches may change."""
    roots = [*modules_of(model), objective and objective.loss_fn]
    devices = [worker.device for worker in model.layout.distinct_workers()]
    return Saved(roots, [part[:2] for part in parts], devices)


def _sampled(output: Any, examples: int) -> Result:
    tensors, structure = flatten(output)
    names = tensor_names(structure, "output")
    samples = {name: sample_of(tensor) for name, tensor in zip(names, tensors, strict=True)}
    return Result(examples, without_objects(structure), samples)


def _leaves_of(loss: Tensor, boundary: set[Any]) -> dict[str, Tensor]:
    """The last layers' results from which the loss is reached, but not through the `boundary`."""
    leaves, seen, pending = {}, boundary | {None}, [loss.grad_fn]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [child for child, _ in node.next_functions]
            if hasattr(node, "variable") and (name := leaf_name(node.variable)):
                leaves[name] = node.variable
    return leaves


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {headline(error)}"
