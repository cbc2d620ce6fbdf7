"""What a run has changed in its model, besides values. A restart would not change it again."""

from typing import Any

from torch import nn

Changes = dict[str, dict[str, Any]]


def describe(model: nn.Module) -> Changes:
    return {
        "requires_grad": {name: p.requires_grad for name, p in model.named_parameters()},
        "training": {name: module.training for name, module in model.named_modules()},
        "shape": {name: list(buffer.shape) for name, buffer in model.named_buffers()},
    }


def changes_since(first: Changes, model: nn.Module, inherited: list[Changes]) -> Changes:
    """Only these are restored, so that a program which now starts otherwise has its way."""
    changes = {
        kind: {
            name: value
            for name, value in now.items()
            if value != first[kind].get(name) or any(name in old[kind] for old in inherited)
        }
        for kind, now in describe(model).items()
    }
    # A save in the midst of an evaluation says nothing of how the model trains.
    if model.training:
        return changes
    return changes | {"training": {}}


def repeat(changes: Changes, model: nn.Module) -> None:
    """Shapes are left to the loading of the weights."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(changes["requires_grad"].get(name, parameter.requires_grad))
    for name, module in model.named_modules():
        module.training = changes["training"].get(name, module.training)
