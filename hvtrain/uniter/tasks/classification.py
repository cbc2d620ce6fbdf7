"""One class out of a few for each example."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional

from hvtrain.uniter.data.batch import Example

NO_LABEL = -1


def class_labels(examples: Sequence[Example]) -> np.ndarray:
    return np.array([NO_LABEL if e.label is None else e.label for e in examples], np.int64)


def measure_classes(logits: Tensor, labels: Tensor) -> dict[str, Tensor | int]:
    return {
        "loss": functional.cross_entropy(logits, labels, ignore_index=NO_LABEL, reduction="sum"),
        "acc": (logits.argmax(1) == labels).sum(),
        "count": (labels != NO_LABEL).sum(),
    }
