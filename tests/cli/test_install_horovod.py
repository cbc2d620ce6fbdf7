"""The command's decisions, with pip and the compiler replaced; and its proof, for real."""

import importlib.util
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hvtrain.cli.install_horovod import command, install_horovod
from hvtrain.cli.install_horovod.machine import Torch
from hvtrain.cli.install_horovod.plan import Plan
from hvtrain.cli.install_horovod.proof import prove_allreduce
from hvtrain.cli.install_horovod.steps import Steps
from hvtrain.cli.install_horovod.wheel import cache_folder, store
from hvtrain.errors import InputError
from tests.launch import ROOT


class FakeMachine:
    def __init__(self, scratch):
        self.plan = Plan(Torch("2.13.0+cpu", "abc", None, Path()), "Open MPI 4.1.4", None)
        self.packages = {}
        self.allreduce_works = True
        self._scratch = scratch
        self._events = []

    def install(self, **options):
        self._events = []
        install_horovod(**options)
        return self._events

    def build_wheel(self, plan, steps):
        self._events.append("build")
        wheel = self._scratch / f"horovod-{plan.version}-py3-none-any.whl"
        wheel.touch()
        return store(wheel, cache_folder(plan))

    def run_pip(self, title, words):
        if "mpi4py>=4" in words:
            self.packages["mpi4py"] = "4.1"
        if isinstance(words[-1], Path):
            self._events.append("install")
            self.packages["horovod"] = words[-1].name.split("-")[1]

    def prove(self, controller, steps):
        self._events.append(controller)
        if not self.allreduce_works:
            raise InputError("the allreduce failed")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    fake = FakeMachine(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(command, "plan_for_this_machine", lambda: fake.plan)
    monkeypatch.setattr(command, "_installed_version", fake.packages.get)
    monkeypatch.setattr(command, "require_compiler", lambda: None)
    monkeypatch.setattr(command, "find_cmake", lambda: "cmake")
    monkeypatch.setattr(command, "build_wheel", fake.build_wheel)
    monkeypatch.setattr(command, "prove_allreduce", fake.prove)
    monkeypatch.setattr(Steps, "run", fake.run_pip)
    return fake


def test_the_first_run_builds_and_proves_and_the_second_does_nothing(machine):
    assert machine.install() == ["build", "install", "MPI", "Gloo"]
    assert machine.install() == []
    assert machine.install(rebuild=True) == ["build", "install", "MPI", "Gloo"]


@pytest.mark.parametrize("missing", ["horovod", "mpi4py"])
def test_a_missing_package_is_restored_without_a_build(machine, missing):
    machine.install()
    del machine.packages[missing]
    assert machine.install() == ["install", "MPI", "Gloo"]
    assert missing in machine.packages


def test_another_torch_gets_its_own_build_and_the_first_is_kept(machine):
    machine.install()
    first = machine.plan
    machine.plan = replace(first, torch=replace(first.torch, version="2.14.1+cpu"))
    assert machine.install() == ["build", "install", "MPI", "Gloo"]
    machine.plan = first
    assert machine.install() == ["install", "MPI", "Gloo"]


def test_a_failed_proof_is_not_taken_for_a_finished_install(machine):
    machine.install()
    machine.allreduce_works = False
    with pytest.raises(InputError):
        machine.install(rebuild=True)
    machine.allreduce_works = True
    assert machine.install() == ["MPI", "Gloo"]


def test_without_mpi_gloo_is_built_alone_and_the_user_is_told(machine, capsys):
    machine.plan = replace(machine.plan, mpi=None)
    assert machine.install() == ["build", "install", "Gloo"]
    assert "mpi4py" not in machine.packages
    assert "Gloo alone" in capsys.readouterr().out


def test_a_missing_tool_is_one_line_and_exit_code_2_without_importing_torch(tmp_path):
    ended = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "hvtrain", "install-horovod", "--rebuild"],
        env={"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    lines = ended.stderr.splitlines()
    (message,) = [line for line in lines if not line.startswith("import time:")]
    assert ended.returncode == 2
    assert message.startswith("hvtrain: ")
    assert "Install" in message
    assert not [line for line in lines if line.endswith(" torch")]


@pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="Horovod is not installed")
def test_the_proof_runs_on_both_ranks_of_the_installed_horovod(tmp_path):
    with Steps(tmp_path / "log") as steps:
        prove_allreduce("Gloo", steps)
    assert (tmp_path / "log").read_text().count("The allreduce on cpu is right.") == 2
