"""Train PyTorch models that are split across GPUs, and learn where a fault was born."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hvtrain.errors import InputError, TrainingFault

if TYPE_CHECKING:
    from hvtrain import amp
    from hvtrain.job import Job, init
    from hvtrain.pipeline.batches import Microbatches
    from hvtrain.pipeline.pipeline import Pipeline
    from hvtrain.training.step import StepResult
    from hvtrain.training.trainer import Trainer
    from hvtrain.watching.loop import watch

__all__ = [
    "InputError",
    "Job",
    "Microbatches",
    "Pipeline",
    "StepResult",
    "Trainer",
    "TrainingFault",
    "amp",
    "init",
    "watch",
]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Job": "hvtrain.job",
    "init": "hvtrain.job",
    "Microbatches": "hvtrain.pipeline.batches",
    "Pipeline": "hvtrain.pipeline.pipeline",
    "Trainer": "hvtrain.training.trainer",
    "StepResult": "hvtrain.training.step",
    "watch": "hvtrain.watching.loop",
}


def __getattr__(name: str) -> Any:
    if name == "amp":
        return import_module("hvtrain.amp")
    if name not in _HOMES:
        raise AttributeError(f"module 'hvtrain' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
