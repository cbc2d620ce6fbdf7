"""A tensor that arrived with other bits than it left with: a broken link, or a race."""

from typing import Any

from hvtrain.faults.check import Check, Numbers
from hvtrain.faults.evidence import Evidence
from hvtrain.faults.races import race_advice
from hvtrain.faults.report import Report, make_report
from hvtrain.faults.status import Flag

_LINK = (
    "The link {link} is at fault. On GPUs the usual cause is peer-to-peer traffic through an IOMMU "
    "or PCIe ACS: boot with iommu=pt or disable ACS, and confirm with `hvtrain doctor`. Until "
    "then, {remedy}."
)
_NETWORK = (
    "The transport between these ranks is at fault. Check the network adapters and, between GPUs, "
    "the IOMMU and PCIe ACS settings. HVTRAIN_TRANSPORT=host under `horovodrun --gloo` sends by "
    "way of the host and plain TCP."
)


class ChangedTransfer(Check):
    order = 40

    def diagnose(self, evidence: Evidence, summaries: list[Numbers]) -> Report | None:
        if Flag.TRANSFER_CHANGED not in evidence.status.flags:
            return None
        world = evidence.mesh.world
        found = [(r, one) for r, own in enumerate(world.gather(evidence.mismatches)) for one in own]
        rank, first = min(found, key=lambda pair: pair[1]["order"])
        again = world.gather(evidence.replay())[rank]
        recurs: bool | None = _link(first) in map(_link, again["mismatches"])
        if not recurs and "links" in again and _link(first) not in again["links"]:
            recurs = None  # the copy is outside the model, so the replay did not repeat it
        del first["order"]
        race = None
        if recurs is False:
            race = evidence.find_race()
        return race or transfer_report(
            evidence.step, rank, first, recurs, first.pop("sender", None)
        )


def transfer_report(
    step: int,
    rank: int,
    mismatch: dict[str, Any],
    recurs: bool | None = None,
    sender: int | None = None,
) -> Report:
    """`rank` received the tensor. `recurs` is what a serialised replay found, if one ran."""
    edge = [mismatch["source"], mismatch["target"]]
    devices = mismatch.get("devices")
    ranks = {rank}
    if sender is not None:
        ranks.add(sender)
    message = (
        f"{mismatch['tensor']} changed on its way from stage {edge[0]} to stage {edge[1]}, in the "
        f"{mismatch['phase']} pass (fingerprint {mismatch['sent']} when sent, "
        f"{mismatch['received']} when received)."
    )
    remedy = f"Pipeline(..., through_host=[{(*sorted(edge),)}]) stages this link through the host"
    if len(ranks) == 1:
        advice = _LINK.format(link="itself", remedy=remedy)
    else:
        advice = _NETWORK
    if devices:  # a copy of the user's own
        remedy = "stage this copy through the host: tensor.cpu().to(device)"
        advice = _LINK.format(link="from {} to {}".format(*devices), remedy=remedy)
    if recurs:
        message += " It changed again with every transfer waited for, so this is not a race."
    elif recurs is not None:
        message += " It arrived intact with every transfer waited for: a race, or a passing fault."
        advice = race_advice(own_loop=bool(devices))
    return make_report(
        "stream-race" if recurs is False else "transfer-corrupt",
        message,
        advice,
        step=step,
        ranks=ranks,
        stage=edge[1],
        microbatch=mismatch["microbatch"],
        phase=mismatch["phase"],
        evidence={"edge": edge, "recurs_when_serialised": recurs, **mismatch},
    )


def _link(mismatch: dict[str, Any]) -> list[Any]:
    return mismatch.get("devices") or [mismatch["source"], mismatch["target"]]


CHECK = ChangedTransfer
