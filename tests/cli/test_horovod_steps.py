"""What the installer shows and keeps while its commands run."""

import os

import psutil
import pytest

from hvtrain.cli.install_horovod import steps as steps_module
from hvtrain.cli.install_horovod.steps import Steps
from hvtrain.cli.install_horovod.wheel import fetch_source
from hvtrain.errors import InputError


@pytest.fixture
def log(tmp_path):
    return tmp_path / "cache" / "install.log"


@pytest.fixture
def steps(log, monkeypatch):
    monkeypatch.setattr(steps_module, "_POLL_SECONDS", 0.02)
    with Steps(log) as opened:
        yield opened


def test_progress_without_a_terminal_is_plain_lines(steps, log, capsys, monkeypatch):
    monkeypatch.setattr(steps_module, "_SECONDS_BETWEEN_LINES", 0.05)
    steps.run("Compiling", ["sh", "-c", "printf '[ %s%%] Built\n' 7 42; sleep 0.5"])
    shown = capsys.readouterr().out
    assert shown.startswith("Compiling\n")
    assert "  42%, " in shown
    assert shown.splitlines()[-1].startswith("  done, ")
    assert not any(noise in shown for noise in ["\r", "\x1b", "Built"])
    assert "[ 42%] Built" in log.read_text()


def test_a_failure_shows_the_first_error_and_the_tail_and_names_the_log(steps, log, capsys):
    steps.run("Earlier", ["echo", "old.cc:1:1: error: from another step"])
    with pytest.raises(InputError) as raised:
        steps.run("Compiling", ["sh", "-c", "echo 'a.cc:3:1: error: no'; seq 1000; exit 3"])
    assert str(raised.value) == f"Compiling failed (exit 3). The full log is {log}"
    shown = capsys.readouterr().err.splitlines()
    assert (shown[0], shown[-1]) == ("  | a.cc:3:1: error: no", "  | 1000")
    assert len(shown) < 40
    assert "\n500\n" in log.read_text()


def test_a_time_limit_ends_even_a_grandchild_that_ignores_the_request(steps, tmp_path, monkeypatch):
    monkeypatch.setattr(steps_module, "_SECONDS_TO_STOP", 0.2)
    script = f"(trap '' TERM; exec sleep 60) & echo $! > {tmp_path}/pid; wait"
    with pytest.raises(InputError, match="did not end in 1 s"):
        steps.run("Checking", ["sh", "-c", script], timeout=1)
    pid = int((tmp_path / "pid").read_text())
    assert has_ended(pid)


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return not psutil.wait_procs([process], 1)[1] or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_unwritable_cache_gets_a_remedy(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Set XDG_CACHE_HOME"):
        Steps(tmp_path / "file" / "install.log")


def test_a_source_with_another_hash_is_refused(steps, tmp_path, monkeypatch, capsys):
    index, scratch = tmp_path / "index", tmp_path / "scratch"
    index.mkdir()
    scratch.mkdir()
    (index / "horovod-0.28.1.tar.gz").write_bytes(b"not the release")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    with pytest.raises(InputError, match="checking its hash failed"):
        fetch_source(scratch, steps)
    assert "DO NOT MATCH THE HASHES" in capsys.readouterr().err
