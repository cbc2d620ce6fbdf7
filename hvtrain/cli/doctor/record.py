"""One rank's findings so far, which survive a check that raises or never returns."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from hvtrain.cli.doctor.findings import Finding, headline
from hvtrain.errors import InputError

_RANK_VARIABLES = ("HOROVOD_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_HANG_REMEDY = (
    "For a step among ranks, check that all started and can reach each other, and set "
    "NCCL_DEBUG=INFO. For a copy, suspect the IOMMU or PCIe ACS. If merely slow, raise --timeout."
)


class Findings:
    def __init__(self, timeout: float, give_up: Callable[["Findings"], None]) -> None:
        """`give_up` is called on another thread, once a step has taken `timeout` seconds."""
        self.findings: list[Finding] = []
        # From the launcher, because findings are due even if the job never forms.
        self.rank = int(next((os.environ[n] for n in _RANK_VARIABLES if n in os.environ), 0))
        self.size = 1
        self._timeout = timeout
        self._give_up = give_up
        self._timer: threading.Timer | None = None

    def add(self, *findings: Finding) -> None:
        self.findings += findings

    def begin(self, step: str) -> None:
        self.finish()
        self._timer = threading.Timer(self._timeout, self._expire, [step])
        self._timer.daemon = True
        self._timer.start()

    def finish(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    @contextmanager
    def attempt(self, check: str, step: str) -> Iterator[None]:
        self.begin(step)
        try:
            yield
        except InputError as error:
            self.add(Finding(check, "error", f"{step} failed", str(error)))
        except Exception as error:  # whatever is broken, the other checks must still be made
            remedy = "Fix this error, which training would meet too, and run the doctor again."
            self.add(Finding(check, "error", f"{step} failed: {headline(error)}", remedy))

    def _expire(self, step: str) -> None:
        self.add(Finding("hang", "error", f"{step} took over {self._timeout:g} s", _HANG_REMEDY))
        self._give_up(self)
