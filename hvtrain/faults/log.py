"""Keep the evidence of a fault: the report, each stage's history, and the offending batch."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from hvtrain.comm.mesh import Mesh
from hvtrain.control.exceptions import own_error
from hvtrain.errors import TrainingFault
from hvtrain.faults.check import check_on_finding
from hvtrain.faults.history import History
from hvtrain.faults.origins import blame_runaway
from hvtrain.faults.record import Record
from hvtrain.report import Report, strict_json, write_report
from hvtrain.tree import flatten, tensor_names

BATCH_VERSION = 1
_RANKS_CHARTED = 16
_FINDINGS_KEPT = 100
log = logging.getLogger("hvtrain")


class FaultLog:
    """`on_finding` says, by kind, which findings to "ignore", and which to "raise"."""

    def __init__(
        self, mesh: Mesh, output_dir: Path | None, on_finding: Mapping[str, str] | None = None
    ) -> None:
        self._mesh = mesh
        self.output_dir = output_dir
        self.on_finding = check_on_finding(on_finding)
        self.findings: list[Report] = []
        self.ruled_out: list[str] = []  # what advice must not offer: the `about` of hints
        self.history = History()
        self._warned: set[str] = set()

    def warn_once(self, message: str) -> None:
        if self._mesh.rank == 0 and message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    def note(self, finding: Report, batches: Callable[[], list[Any]]) -> None:
        """All ranks call this. It is filed once, and raised if the user has made it fatal."""
        action = self.on_finding.get(finding["kind"])
        same = ("kind", "ranks", "module", "phase")
        alike = [old for old in self.findings if all(old[key] == finding[key] for key in same)]
        # A spike in the same place is news only if it is much larger.
        is_known = any(2 * _size_of(old) >= _size_of(finding) for old in alike)
        if action == "raise":
            raise TrainingFault(self.file(finding | {"fatal": True}, batches()))
        if action != "ignore" and not is_known:
            self.file(finding, batches() if finding["kind"] == "spike" else [])

    def file_fault(self, report: Report, record: Record) -> None:
        """All ranks call this. It is raised, unless the run is to survive it."""
        self.file(report, record.source.batches(), record.source.context())
        if report["fatal"]:
            raise TrainingFault(report) from own_error(record.failure)

    def file(
        self, report: Report, batches: list[Any], context: dict[str, Any] | None = None
    ) -> Report:
        """All ranks call this with one report. `context` is this rank's view of the step."""
        mesh = self._mesh
        at_fault = mesh.rank in report["ranks"]
        own: dict[str, Any] = {}
        if at_fault and batches:
            own["batch"] = self._save_batches(report, batches)
        # The page draws one replica: that of the first rank at fault.
        if report["ranks"] and mesh.place_of(report["ranks"][0]).replica == mesh.here.replica:
            own["history"] = list(self.history.steps)
            own["context"] = context
        if at_fault or mesh.rank < _RANKS_CHARTED:
            own["load"] = list(self.history.load)
        if report["kind"].startswith("nonfinite"):
            own["runaway"] = self.history.runaway()
        gathered = mesh.world.gather(strict_json(own))
        for part in ("batch", "history", "context", "load"):
            found = {str(rank): own[part] for rank, own in enumerate(gathered) if own.get(part)}
            if found:
                report["evidence"][part] = found
        runaway = next(filter(None, (own.get("runaway") for own in gathered)), None)
        if runaway is not None and report["fatal"]:
            report["evidence"]["runaway"] = runaway
            report["message"], report["advice"] = blame_runaway(report, runaway)
        if not report["fatal"]:
            self.findings = [*self.findings[-_FINDINGS_KEPT + 1 :], report]
        if mesh.rank == 0:
            path = write_report(report, self.output_dir)
            if not report["fatal"]:
                log.warning("%s: %s %s", report["kind"], report["message"], report["advice"])
            elif path is not None:
                log.error("The fault report is in %s; `hvtrain report` shows it.", path)
        mesh.world.barrier()  # a launcher kills rank 0 as soon as another rank exits
        return report

    def _save_batches(self, report: Report, batches: list[Any]) -> str | None:
        if self.output_dir is None:
            return None
        tensors: dict[str, torch.Tensor] = {}
        for index, batch in enumerate(batches):
            for part, tree in zip(("inputs", "target"), batch[:2], strict=True):
                leaves, structure = flatten(tree)
                names = tensor_names(structure, f"microbatch {index}: {part}")
                # A view would drag its whole storage, perhaps the data set, into the file.
                copies = (leaf.detach().to("cpu", copy=True) for leaf in leaves)
                tensors.update(zip(names, copies, strict=True))
        name = f"step-{report['step']:08d}-rank-{self._mesh.rank}.batch.pt"
        try:
            (self.output_dir / "faults").mkdir(parents=True, exist_ok=True)
            contents = {"version": BATCH_VERSION, "tensors": tensors}
            torch.save(contents, self.output_dir / "faults" / name)
        except (OSError, RuntimeError) as error:
            log.warning("could not save the offending batch: %s", error)
            return None
        return name


def _size_of(finding: Report) -> float:
    return abs(float(finding["evidence"].get("value", 0)))
