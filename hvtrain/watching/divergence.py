"""What each rank did in an update, to say why the weights differ after it."""

from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from hvtrain.comm.group import Group
from hvtrain.report import Report, name_ranks, strict_json

_SETTINGS = (int, float, str, tuple, Tensor)
_BYPASSED = "Call the DDP wrapper itself, not its .module: its forward pass arms the reduction."
_NO_SYNC = "Run the step's last micro-batch, forward and backward, outside no_sync()."
_UNEQUAL_SETTING = (
    "Give every rank's optimizer the same settings. Step a scheduler on all ranks, and feed one "
    "that follows a metric, such as ReduceLROnPlateau, the mean over all ranks."
)
_UNEQUAL_SCALE = "Reduce the gradients before the scaler sees them, and restore it on every rank."
_EDITED = (
    "Its gradient and the optimizer's settings were the same on all ranks, so look for an edit or "
    "a load on some ranks only, of the weights or of the optimizer's state."
)


class LastUpdate:
    def __init__(self, world: Group, model: nn.Module, optimizer: Optimizer) -> None:
        self._world = world
        self._optimizer = optimizer
        self._in_ddp = any(isinstance(m, DistributedDataParallel) for m in model.modules())
        self._settings: dict[str, Any] = {}
        self._synced: bool | None = None

    def record(self, scale: float, synced: bool | None) -> None:
        """`synced` is whether DDP's last forward pass armed a reduction; None if it had none."""
        self._synced = synced
        self._settings = {"the loss scale": scale}
        for number, group in enumerate(self._optimizer.param_groups):
            for key, value in group.items():
                if isinstance(value, _SETTINGS):
                    if key == "lr":
                        name = "the learning rate"
                    else:
                        name = f"'{key}'"
                    if isinstance(value, Tensor):
                        value = value.clone()
                    self._settings[f"{name} of parameter group {number}"] = value

    def explain(self, report: Report) -> Report:
        """All ranks call this with one report, of any kind."""
        if "unreduced" not in report["evidence"] or not report["step"]:
            return report
        own = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in self._settings.items()}
        shown = {key: str(value) for key, value in own.items()}
        synced, settings = zip(*self._world.gather([self._synced, shown]), strict=True)
        unreduced = report["evidence"]["unreduced"]
        if unreduced and self._in_ddp and None in synced:
            ranks = name_ranks(rank for rank, armed in enumerate(synced) if armed is None)
            return _because(report, f"DDP's forward pass never ran on {ranks}", _BYPASSED)
        if unreduced and False in synced:
            return _because(report, "DDP's last forward pass ran under no_sync()", _NO_SYNC)
        for name in settings[0]:
            values = {rank: found.get(name) for rank, found in enumerate(settings)}
            if len(set(values.values())) > 1:
                report["evidence"]["settings"] = strict_json({name: values})
                if name == "the loss scale":
                    advice = _UNEQUAL_SCALE
                else:
                    advice = _UNEQUAL_SETTING
                return _because(report, f"{name} was {_by_rank(values)}", advice)
        if unreduced:
            return report
        return report | {"advice": _EDITED}


def _because(report: Report, cause: str, advice: str) -> Report:
    return report | {"message": f"{report['message']} In that step {cause}.", "advice": advice}


def _by_rank(values: dict[int, Any]) -> str:
    return ", but ".join(
        f"{value} on {name_ranks(rank for rank in values if values[rank] == value)}"
        for value in dict.fromkeys(values.values())
    )
