"""Run the real command line inside the test's process."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from hvtrain.cli.main import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def hvtrain_command(*words):
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["hvtrain", *map(str, words)]),
        mock.patch("hvtrain.monitoring.logs.log_to_terminal"),  # its handler would outlive the test
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as ended,
    ):
        main()
    return Ran(ended.value.code, out.getvalue(), err.getvalue())
