"""Log lines in the original's format, on the terminal and in log/log.txt."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# The original logs from its scripts, and tools that read its logs look for that name.
_FORMAT = logging.Formatter(
    "%(asctime)s - %(levelname)s - __main__ -   %(message)s", datefmt="%m/%d/%Y %H:%M:%S"
)
_RANK_VARIABLES = ("HOROVOD_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_logger = logging.getLogger("hvtrain")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_line(self.format(record))
        except OSError:  # a closed pipe must not end the training
            self.handleError(record)


def print_line(line: str) -> None:
    """In one write, because mpirun puts its prefix before each."""
    sys.stdout.write(f"{line}\n")  # looked up each time: a live progress bar replaces it
    sys.stdout.flush()


def log_to_terminal() -> None:
    """Rank 0 speaks for all. Configs are read before the job is joined, so ask the launcher."""
    rank = next((os.environ[name] for name in _RANK_VARIABLES if name in os.environ), "0")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for accents under an ASCII locale
    if not any(isinstance(handler, _Terminal) for handler in _logger.handlers):
        handler = _Terminal()
        handler.setFormatter(_FORMAT)
        _logger.addHandler(handler)
    _logger.setLevel(logging.INFO if rank == "0" else logging.ERROR)


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_FORMAT)
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        handler.close()
