"""What a trial has given, in the form in which the questions compare it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from hvtrain.control.exceptions import headline
from hvtrain.devices.base import Device
from hvtrain.pipeline.proof.compare import Sample, sample_of
from hvtrain.pipeline.proof.marks import Marks
from hvtrain.tree import Structure, flatten, tensor_names, without_objects
from hvtrain.weights.levels import widen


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

    run: Run
    marks: list[Marks]
    states: list[dict[str, dict[str, str]]]
    has_same_inputs: bool  # on all ranks; known only if the pass was marked


def sampled(output: Any, examples: int) -> Result:
    """It waits for no device, so its samples stay there until `read`."""
    tensors, structure = flatten(output)
    names = tensor_names(structure, "output")
    samples = {name: sample_of(tensor) for name, tensor in zip(names, tensors, strict=True)}
    return Result(examples, without_objects(structure), samples)


def read(result: Result, device: Device) -> Result:
    result.outputs = {name: on_host(sample, device) for name, sample in result.outputs.items()}
    return result


def on_host(sample: Sample, device: Device) -> Sample:
    return sample._replace(values=device.read(widen(sample.values)))


def described(error: BaseException) -> str:
    return f"{type(error).__name__}: {headline(error)}"
