"""Why the weights differ after an update, from what each rank did in it."""

from typing import Any

from torch import Tensor

from hvtrain.comm.group import Group
from hvtrain.faults.record import LastUpdate
from hvtrain.report import Report, name_ranks, strict_json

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


def narrow_down(report: Report, last: LastUpdate, world: Group) -> Report:
    """All ranks call this with one report of diverged replicas."""
    own = {k: v.tolist() if isinstance(v, Tensor) else v for k, v in last.settings.items()}
    shown = {key: str(value) for key, value in own.items()}
    synced, settings = zip(*world.gather([last.synced, shown]), strict=True)
    unreduced = report["evidence"]["unreduced"]
    if unreduced and last.is_in_ddp and None in synced:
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
