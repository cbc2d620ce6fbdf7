"""One or several optimizers, over separate parameters, seen as one. The same for schedulers."""

import warnings
from itertools import islice
from typing import Any

from torch.optim import Optimizer


def as_list(one_or_several: Any) -> list[Any]:
    if isinstance(one_or_several, list | tuple):
        return list(one_or_several)
    if one_or_several is None:
        return []
    return [one_or_several]


class Optimizers(list[Optimizer]):
    @property
    def name(self) -> str:
        return " and ".join(type(optimizer).__name__ for optimizer in self)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """Parameters are numbered through all the optimizers."""
        whole: dict[str, Any] = {"state": {}, "param_groups": []}
        for own in (optimizer.state_dict() for optimizer in self):
            first = sum(len(group["params"]) for group in whole["param_groups"])
            whole |= {key: value for key, value in own.items() if key not in whole}
            whole["state"] |= {first + number: state for number, state in own["state"].items()}
            for group in own["param_groups"]:
                whole["param_groups"] += [group | {"params": [first + n for n in group["params"]]}]
        return whole

    def load_state_dict(self, whole: dict[str, Any]) -> None:
        groups = iter(whole["param_groups"])
        for optimizer in self:
            own = list(islice(groups, len(optimizer.param_groups)))
            numbers = {number for group in own for number in group["params"]}
            state = {n: state for n, state in whole["state"].items() if n in numbers}
            optimizer.load_state_dict(whole | {"state": state, "param_groups": own})


class Schedulers(list[Any]):
    def step(self) -> None:
        for scheduler in self:
            with warnings.catch_warnings():  # the first update may have been skipped
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                scheduler.step()

    def state_dict(self) -> Any:
        """That of a lone scheduler is as it gives it."""
        states = [scheduler.state_dict() for scheduler in self]
        if len(states) == 1:
            return states[0]
        return states or None

    def load_state_dict(self, saved: Any) -> None:
        if len(self) == 1:
            saved = [saved]
        for scheduler, state in zip(self, saved, strict=True):
            scheduler.load_state_dict(state)
