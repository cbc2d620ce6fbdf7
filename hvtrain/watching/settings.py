"""The settings of an update, which all ranks must share if their weights are to stay equal."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def settings_of(optimizer: Optimizer, scale: float) -> dict[str, Any]:
    """A tensor is copied and not read, for it may be on a device."""
    settings: dict[str, Any] = {"the loss scale": scale}
    for number, group in enumerate(optimizer.param_groups):
        for key, value in group.items():
            name = f"'{key}' of parameter group {number}"
            if key == "lr":
                name = f"the learning rate of parameter group {number}"
            if isinstance(value, Tensor):
                settings[name] = value.clone()
            elif isinstance(value, int | float | str | tuple):
                settings[name] = value
    return settings
