"""The races that the stand-in finds, in pytest's process and in every rank that it starts."""

import atexit
import os
import tempfile
from pathlib import Path

from tests.cuda import standin


def collect_races():
    """Call it before any rank is started."""
    if standin.IS_IN_USE:
        descriptor, log = tempfile.mkstemp(prefix="hvtrain-races-")
        os.close(descriptor)
        atexit.register(os.unlink, log)
        os.environ["STANDIN_RACE_LOG"] = log


def take_races():
    """Those since the last call, each once."""
    if not standin.IS_IN_USE:
        return []
    log = Path(os.environ["STANDIN_RACE_LOG"])
    races = log.read_text().splitlines()
    log.write_text("")
    return list(dict.fromkeys(races))
