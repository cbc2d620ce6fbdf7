"""The report of a tensor whose fingerprints at the two ends of a transfer differ."""

from collections.abc import Collection
from typing import Any

from hvtrain.report import Hint, Report, advise, make_report

_LINK = (
    "The link {} is at fault. On GPUs the usual cause is peer-to-peer traffic through an IOMMU or "
    "PCIe ACS: boot with iommu=pt or disable ACS, and confirm with `hvtrain doctor`."
)
_NETWORK = (
    "The transport between these ranks is at fault. Check the network adapters and, between GPUs, "
    "the IOMMU and PCIe ACS settings."
)
_PLAIN_TCP = Hint(
    "HVTRAIN_TRANSPORT=host under `horovodrun --gloo` sends by way of the host and plain TCP.",
    about="HVTRAIN_TRANSPORT=host",
)


def transfer_report(
    step: int,
    rank: int,
    mismatch: dict[str, Any],
    sender: int | None = None,
    ruled_out: Collection[str] = (),
) -> Report:
    """`rank` received the tensor."""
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
    if devices:  # a copy of the user's own
        advice = _LINK.format(f"from {devices[0]} to {devices[1]}")
        advice += " Until then, stage this copy through the host: tensor.cpu().to(device)."
    elif len(ranks) == 1:
        setting = f"through_host=[{tuple(sorted(edge))}]"
        remedy = f"Until then, Pipeline(..., {setting}) stages this link through the host."
        advice = advise(_LINK.format("itself"), Hint(remedy, about=setting), ruled_out=ruled_out)
    else:
        advice = advise(_NETWORK, _PLAIN_TCP, ruled_out=ruled_out)
    return make_report(
        "transfer-corrupt",
        message,
        advice,
        step=step,
        ranks=ranks,
        stage=edge[1],
        microbatch=mismatch["microbatch"],
        phase=mismatch["phase"],
        evidence={"edge": edge, "recurs_when_serialised": None, **mismatch},
    )
