"""The report of a tensor whose fingerprints at the two ends of a transfer differ."""

from typing import Any

from hvtrain.report import Report, make_report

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


def transfer_report(
    step: int, rank: int, mismatch: dict[str, Any], sender: int | None = None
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
    remedy = f"Pipeline(..., through_host=[{(*sorted(edge),)}]) stages this link through the host"
    if len(ranks) == 1:
        advice = _LINK.format(link="itself", remedy=remedy)
    else:
        advice = _NETWORK
    if devices:  # a copy of the user's own
        remedy = "stage this copy through the host: tensor.cpu().to(device)"
        advice = _LINK.format(link="from {} to {}".format(*devices), remedy=remedy)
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
