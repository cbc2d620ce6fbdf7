"""`make test-gpu`, with a stand-in for Python that claims to have cards."""

import os
import subprocess

import pytest

from tests.launch import ROOT


def run_with(cards, folder, failing="nothing"):
    python = folder / "python"
    answer = f'[ "$1" = -c ] && echo {cards} && exit; echo "ran $*"; [ "$2" != {failing} ]'
    python.write_text(f"#!/bin/sh\n{answer}\n")
    python.chmod(0o755)
    env = os.environ | {"PYTHON": str(python), "REPORT": str(folder / "report")}
    command = ["bash", ROOT / "scripts/test_gpu.sh"]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("cards", [1, 2])
def test_all_parts_go_into_one_file_even_after_one_has_failed(cards, tmp_path):
    from benchmarks.__main__ import PARTS
    from benchmarks.measures import RACES

    assert run_with(cards, tmp_path, failing="pytest").returncode == 1
    report = (tmp_path / "report").read_text()
    assert report.endswith("Failed: tests\n")
    fitting = [p for p in PARTS if p not in RACES or RACES[p].contenders[0].ranks <= cards]
    assert [part for part in PARTS if f"--only {part} " in report] == fitting


def test_without_a_gpu_it_says_so(tmp_path):
    ended = run_with(0, tmp_path)
    assert (ended.returncode, "sees no GPU" in ended.stderr) == (2, True)
    assert not (tmp_path / "report").exists()
