"""The losses of pre-training. Each names, in the layout, the head that it reads."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hvtrain.errors import InputError
from hvtrain.uniter.data.batch import Example, Microbatch, Packing, present
from hvtrain.uniter.data.source import Objective, Target
from hvtrain.uniter.model.attention import pad
from hvtrain.uniter.model.transport import transport_distance
from hvtrain.uniter.tasks.classification import NO_LABEL, class_labels, measure_classes


def _inputs_for(head: str, packing: Packing, picks: np.ndarray) -> dict[str, Any]:
    inputs = packing.inputs(picks)
    inputs["layout"]["head"] = head
    return inputs


class WordPrediction(Objective):
    def collate(self, examples: Sequence[Example]) -> Microbatch:
        packing = Packing(examples)
        labels = np.concatenate([example.label for example in examples])
        picked = labels != NO_LABEL
        inputs = _inputs_for("words", packing, packing.tokens[picked])
        return Microbatch(inputs, {"labels": labels[picked]})

    def units(self, example: Example) -> int:
        return len(example.label) - example.label.count(NO_LABEL)

    def losses(self, output: Tensor, target: Target) -> Tensor:
        return functional.cross_entropy(output, target["labels"], reduction="none")

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        return measure_classes(output, target["labels"])


def _hide_regions(head: str, examples: Sequence[Example]) -> tuple[dict[str, Any], np.ndarray]:
    """The model's input, and the features that were taken out of it."""
    packing = Packing(examples)
    hidden = np.concatenate([example.label for example in examples])
    inputs = _inputs_for(head, packing, packing.regions[hidden]) | {"img_masks": hidden}
    features = inputs["img_feat"][hidden]
    inputs["img_feat"][hidden] = 0
    return inputs, features


class FeatureRegression(Objective):
    def collate(self, examples: Sequence[Example]) -> Microbatch:
        inputs, features = _hide_regions("features", examples)
        return Microbatch(inputs, {"features": features})

    def units(self, example: Example) -> int:
        return int(example.label.sum())

    def losses(self, output: Tensor, target: Target) -> Tensor:
        return functional.mse_loss(output, target["features"].float(), reduction="none").mean(1)

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        return {"loss": self.losses(output, target).sum(), "count": len(output)}


class RegionClassification(Objective):
    """Predict the detector's likeliest class other than the background."""

    def __init__(self, classes: int) -> None:
        self._classes = classes

    def collate(self, examples: Sequence[Example]) -> Microbatch:
        inputs, _ = _hide_regions("classes", examples)
        labels = np.concatenate(
            [np.asarray(e.rows[0].regions.soft_labels)[e.label] for e in examples]
        )
        if labels.shape[1] != self._classes:
            raise InputError(
                f"The images' soft_labels have {labels.shape[1]} classes, but the model has "
                f'{self._classes}. Put "img_label_dim": {labels.shape[1]} in the model_config file.'
            )
        return Microbatch(inputs, {"soft_labels": labels})

    def units(self, example: Example) -> int:
        return int(example.label.sum())

    def losses(self, output: Tensor, target: Target) -> Tensor:
        likeliest = target["soft_labels"][:, 1:].argmax(1) + 1
        return functional.cross_entropy(output, likeliest, reduction="none")

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        right = output[:, 1:].argmax(1) == target["soft_labels"][:, 1:].argmax(1)
        return {"loss": self.losses(output, target).sum(), "acc": right.sum(), "count": len(output)}


class RegionDistribution(RegionClassification):
    """Predict the detector's whole distribution."""

    def losses(self, output: Tensor, target: Target) -> Tensor:
        labels = target["soft_labels"].float()
        return functional.kl_div(output.log_softmax(1), labels, reduction="none").mean(1)

    def measure(self, output: Tensor, target: Target) -> dict[str, Tensor | int]:
        # As in the original, validation sums over the classes where training averages.
        loss = self.losses(output, target).sum() * output.size(1)
        right = output.argmax(1) == target["soft_labels"].argmax(1)
        return {"loss": loss, "acc": right.sum(), "count": len(output)}


class Matching(Objective):
    """Is this the caption's own image? The head gives its logits and the other picked states."""

    def __init__(self, transport_weight: float) -> None:
        self._transport_weight = transport_weight

    def collate(self, examples: Sequence[Example]) -> Microbatch:
        packing = Packing(examples)
        picks = [packing.first_tokens]
        target = {"labels": class_labels(examples)}
        if self._transport_weight:
            picks += [packing.tokens, packing.regions]
            for side, counts in (("word", packing.token_counts), ("region", packing.region_counts)):
                target[f"{side}_mask"] = present(counts)
                target[f"{side}_slots"] = np.flatnonzero(present(counts))
        inputs = _inputs_for("match", packing, np.concatenate(picks))
        return Microbatch(inputs, target)

    def distances(self, states: Tensor, target: Target) -> Tensor:
        word_count = len(target["word_slots"])
        words = pad(states[:word_count], target["word_mask"], target["word_slots"])
        regions = pad(states[word_count:], target["region_mask"], target["region_slots"])
        return transport_distance(words, target["word_mask"], regions, target["region_mask"])

    def losses(self, output: tuple[Tensor, Tensor], target: Target) -> Tensor:
        logits, states = output
        labels = target["labels"]
        losses = functional.cross_entropy(logits, labels, reduction="none")
        if not self._transport_weight:
            return losses
        return losses + self._transport_weight * self.distances(states, target) * (2 * labels - 1)

    def measure(self, output: tuple[Tensor, Tensor], target: Target) -> dict[str, Tensor | int]:
        logits, states = output
        labels = target["labels"]
        sums = measure_classes(logits, labels)
        if not self._transport_weight:
            return sums
        distances = self.distances(states, target)
        positive = torch.where(labels == 1, distances, 0).sum()
        negative = torch.where(labels == 0, distances, 0).sum()
        return sums | {"ot_loss": positive - negative, "ot_pos": positive, "ot_neg": negative}
