"""From a watched step's evidence to a report. All ranks take every branch here together."""

import logging
from typing import Any

from hvtrain.trace.numeric_faults import origin_report, oversized_report, trace_back
from hvtrain.trace.report import Report, locate
from hvtrain.trace.transfer_faults import race_report, transfer_report, vanished_report
from hvtrain.trace.weight_checks import confirm_nonfinite, divergence_report
from hvtrain.training.diagnosis import diagnose_weights
from hvtrain.training.update import OVERFLOWS_BEFORE_REPLAY
from hvtrain.training.verdict import Flag
from hvtrain.training.watch import reports
from hvtrain.training.watch.evidence import Evidence, Watched
from hvtrain.training.watch.replay import Finding, Replay

log = logging.getLogger("hvtrain")


class Judge:
    def __init__(self, watched: Watched) -> None:
        self._watched, self._job = watched, watched.job
        self._replay = Replay(watched.model, watched.passes, watched.copies, self._job._progress)
        self._overflows = 0  # in a row
        self._last_gradients: list[dict[str, Any]] = []

    @property
    def doubts_overflow(self) -> bool:
        """Whether one more overflow will be replayed at scale 1."""
        return (self._overflows + 1) % OVERFLOWS_BEFORE_REPLAY == 0

    def examine(self, evidence: Evidence) -> Report | None:
        """Causes before their effects: the order of calls, weights, links, then the arithmetic."""
        flags, step = evidence.flags, evidence.step
        report = reports.mismatch_report(evidence.rows)
        if report is None and Flag.SUSPECT_WEIGHT in flags:
            report = diagnose_weights(self._job, step - 1, evidence.suspect_weights)
        if report is None and evidence.drifted:
            report = self._divergence(evidence)
        if report is None and Flag.TRANSFER_CHANGED in flags:
            report = self._transfer(evidence)
        report = report or self._arithmetic(evidence)
        if report is None and Flag.SUSPECT_BUFFER in flags:
            last_step = step - evidence.rows[0].leaving
            report = diagnose_weights(self._job, last_step, evidence.buffers.suspects())
        self._last_gradients = evidence.gradient_checksums
        return report and reports.for_own_loop(report)

    def _divergence(self, evidence: Evidence) -> Report:
        step, checksums = evidence.step - 1, self._job.gather(evidence.weights.checksums())
        if step == 0:
            return divergence_report(0, checksums, "before the first step", reports.NEVER_BROADCAST)
        report = divergence_report(step, checksums, "since this step's update", reports.EDITED)
        own = [
            item["checksum"] for item in self._last_gradients if item["name"] == report["module"]
        ]
        if len({tuple(sums) for sums in self._job.gather(own)}) > 1:
            report["message"] += " Its gradient differed already: part of it was never reduced."
            report["advice"] = reports.NEVER_REDUCED
        return report

    def _transfer(self, evidence: Evidence) -> Report:
        firsts = self._job.gather(evidence.mismatches[:1])
        rank, first = next((rank, found[0]) for rank, found in enumerate(firsts) if found)
        again, link = self._job.gather(self._replay.trace([]))[rank], first["devices"]
        recurs: bool | None = any(mismatch["devices"] == link for mismatch in again["mismatches"])
        if not recurs and link not in again["links"]:
            recurs = None  # the copy is outside the model, so the replay did not repeat it
        if recurs is False and (race := self._race(evidence.step)):
            return race
        report = transfer_report(evidence.step, rank, first, recurs)
        report["advice"] = reports.RACE if recurs is False else reports.BROKEN_LINK.format(*link)
        return report

    def _arithmetic(self, evidence: Evidence) -> Report | None:
        bad_loss = Flag.NONFINITE_LOSS in evidence.flags
        if not bad_loss and Flag.NONFINITE_GRADIENT not in evidence.flags:
            self._overflows = 0
            return None
        scaled = evidence.scale_can_fall and not bad_loss
        report = None
        if not scaled or self.doubts_overflow:
            report = self._nonfinite(evidence, "losses" if bad_loss else "gradients", scaled)
        self._overflows += 1
        if report is None and self._job.rank == 0:
            log.info(
                "%s: gradient overflow at loss scale %g", locate(evidence.step, []), evidence.scale
            )
        return report

    def _nonfinite(self, evidence: Evidence, symptom: str, scaled: bool) -> Report | None:
        """None if a lower loss scale may cure it."""
        watched, step = self._watched, evidence.step
        reached = [record for record in watched.passes.kept if record.reached]
        own = self._replay.trace(evidence.bad_losses) | self._sighting(evidence, symptom)
        if scaled and not all(record.unscaled for record in reached):
            own |= {"gradients": [], "outside": []}
        findings = self._job.gather(own)
        if birth := trace_back(findings, symptom, 1):
            origin, ranks = birth
            origin["stage"] = watched.stages.of_module(origin.get("name") or origin["module"])
            return origin_report(step, ranks, origin, symptom, scaled=scaled)
        phase = "forward" if symptom == "losses" else "backward"
        outside = {
            rank: places[0]
            for rank, finding in enumerate(findings)
            if (places := [seen for seen in finding["outside"] if seen["phase"] == phase])
        }
        if outside and not any(finding["gap"] for finding in findings):
            # A race may have given the loss finite values that were wrong.
            race = self._race(step)
            return race or reports.loss_function_report(step, list(outside), outside[min(outside)])
        return None if scaled else self._unexplained(evidence, phase, findings)

    def _unexplained(self, evidence: Evidence, phase: str, findings: list[Finding]) -> Report:
        step = evidence.step
        ranks = [rank for rank, finding in enumerate(findings) if finding["seen"]]
        holders = evidence.ranks_with(Flag.NONFINITE_GRADIENT)
        first = findings[(ranks or holders)[0]]
        if phase == "backward" and not any(finding["parameter"] for finding in findings):
            return oversized_report(step, holders, None)
        gaps = [
            f["gap"] or f"it failed with {f['error']}" for f in findings if f["gap"] or f["error"]
        ]
        if gaps:
            return reports.untraced_report(step, ranks or holders, phase, first, gaps[0])
        if not ranks:
            return reports.after_backward_report(step, holders, first["parameter"])
        noun = "the loss" if phase == "forward" else "a gradient"
        seen = {"microbatch": first["microbatch"], "phase": phase}
        return self._race(step) or vanished_report(step, ranks, noun, seen) | {
            "advice": reports.RACE
        }

    def _sighting(self, evidence: Evidence, symptom: str) -> Finding:
        """What the step itself showed, and whether a replay repeats all of it."""
        watched = self._watched
        bad = evidence.bad_losses if symptom == "losses" else evidence.bad_backwards
        spoilt = confirm_nonfinite(watched.weights.gradients())
        chained = any(record.reached and not record.gradients for record in watched.passes.kept)
        gap = None
        if watched.passes.lost:
            gap = "the step's earliest micro-batches were too large to keep"
        elif watched.backwards.bypassed or chained or not watched.backwards.done:
            gap = "the loss does not depend on the weights through the model's output alone"
        return {
            "seen": bool(bad),
            "microbatch": bad[0] if bad else None,
            "parameter": spoilt[-1]["name"] if spoilt else None,
            "gap": gap,
        }

    def _race(self, step: int) -> Report | None:
        races = enumerate(self._job.gather(self._replay.find_race()))
        return next((race_report(step, rank, race) for rank, race in races if race), None)
