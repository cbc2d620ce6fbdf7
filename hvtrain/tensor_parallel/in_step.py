"""Keeps a stage's tensor ranks in step, since each of their sums needs all of them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from hvtrain.comm.mesh import Mesh
from hvtrain.control.exceptions import local_report
from hvtrain.control.guard import fail_alone
from hvtrain.errors import InputError, PeerAbortedError, is_shared
from hvtrain.internals import no_function_modes
from hvtrain.report import name_ranks
from hvtrain.trace.checksum import batch_checksum

_OTHER_BATCHES = (
    "The tensor ranks of a stage must be given the same batch, but {ranks} have different ones. "
    "Use job.loader, or divide and seed the data by job.replica, not by job.rank."
)
_NO_RETRY = (
    " Its stage's other tensor ranks were left waiting for it, so the step cannot be tried again."
)


def common_seed(mesh: Mesh) -> int:
    """PyTorch's, as the first tensor rank has it. All must drop the same units out."""
    if mesh.tensor_ranks == 1:
        return torch.initial_seed()
    return mesh.open_tensor_group().gather(torch.initial_seed())[0]


def obstacle_to_pass(mesh: Mesh, batch: list[Any]) -> Exception | None:
    """All ranks call this before a pass. `batch` is empty on one that will compute nothing."""
    if mesh.tensor_ranks == 1:
        return None
    group = mesh.open_tensor_group()
    idle = bytes(8)
    own = idle
    if batch:
        own = batch_checksum(batch).to_bytes(8)
    # With batches of other shapes their sums would not match, and with other values be wrong.
    found = set(group.begin_pass(own))
    if len(found) == 1 or own == idle:
        return None
    if idle in found:  # that rank has the cause
        return PeerAbortedError()
    return InputError(_OTHER_BATCHES.format(ranks=name_ranks(group.ranks)))


@contextmanager
def failing_together(mesh: Mesh) -> Iterator[None]:
    """Around work with sums in it that is no pass of the pipeline. All ranks call this."""
    with no_function_modes():
        obstacle_to_pass(mesh, [])
    try:
        yield
    except Exception as error:
        if not is_shared(error) and mesh.progress.waiting_in is None:
            end_job_unless_alike(mesh, error)
        raise


def end_job_unless_alike(mesh: Mesh, error: Exception) -> None:
    """For a rank that has failed in a pass. It cannot know which sums its peers are waiting in.

    If all have failed at the same place, as they do for a cause in the model or the batch, none
    is waiting, and the error is like any other.
    """
    if mesh.tensor_ranks == 1:
        return
    if mesh.open_tensor_group().have_failed_alike(str(mesh.progress.position)):
        return
    report = local_report(mesh, error)
    if report["kind"] == "out-of-memory":
        report["message"] += _NO_RETRY
    raise fail_alone(report, None, cut_off=isinstance(error, PeerAbortedError)) from error
