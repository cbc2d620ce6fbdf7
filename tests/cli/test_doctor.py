import json
import os
import re
import sys
import threading
from pathlib import Path

import pytest
import torch

from hvtrain.cli.doctor.copies import check_copies
from hvtrain.cli.doctor.gpus import Gpu, judge_absence, judge_gpus, query_gpus
from hvtrain.cli.doctor.horovod import Build, judge_horovod, probe_horovod
from hvtrain.cli.doctor.ranks import judge_placement
from hvtrain.cli.doctor.software import judge_apex, judge_versions
from hvtrain.cli.main import main
from hvtrain.comm.backends.torch_distributed import TorchBackend
from hvtrain.devices.simulated import SimulatedDevice
from tests.launch import ROOT, launch, on_ranks

A100, T4 = Gpu(0, "A100", (8, 0), False), Gpu(1, "T4", (7, 5), False)
EXHAUSTIVE = pytest.mark.exhaustive


def troubles(findings):
    findings = [finding for finding in findings if finding.status != "ok"]
    assert all(finding.remedy for finding in findings)
    return [f"{finding.status} {finding.check}: {finding.message}" for finding in findings]


def by_check(path):
    result = json.loads(path.read_text())
    assert result["version"] == 1
    assert all(own["remedy"] for own in result["findings"] if own["status"] != "ok")
    return {own["check"]: own for own in result["findings"]}


def broken_horovod(folder, code):
    (folder / "horovod").mkdir()
    (folder / "horovod/__init__.py").write_text("")
    (folder / "horovod/torch.py").write_text(code)
    (folder / "horovod/metadata.json").write_text('{"pytorch": "2.1.0"}')
    return f"{folder}{os.pathsep}{ROOT}"


@pytest.mark.parametrize(
    "launcher",
    ["mpi", pytest.param("gloo", marks=EXHAUSTIVE), pytest.param("torchrun", marks=EXHAUSTIVE)],
)
def test_a_healthy_job_passes_and_rank_0_speaks_for_it(launcher, tmp_path):
    path = tmp_path / "doctor.json"
    ended = launch(launcher, 2, "-m", "hvtrain", "doctor", "--output", path)
    found = by_check(path)
    assert {found[check]["status"] for check in ("copies", "agreement", "allreduce")} == {"ok"}
    assert found["allreduce"]["ranks"] == [0, 1]
    assert ended.output.count("versions:") == 1


def doctor_with_a_faulty_rank(path):
    if os.environ["RANK"] == "1":
        os.environ["NCCL_ALGO"] = "Tree"
        honest = TorchBackend.allreduce

        def lossy(self, tensor, *arguments):
            tensor[7] += 1
            return honest(self, tensor, *arguments)

        TorchBackend.allreduce = lossy
    sys.argv = ["hvtrain", "doctor", "--output", path]
    main()


def test_ranks_that_differ_and_a_wrong_sum_are_errors(tmp_path):
    path = tmp_path / "doctor.json"
    assert launch("torchrun", 2, *on_ranks(doctor_with_a_faulty_rank, path), check=False).returncode
    found = by_check(path)
    assert found["agreement"]["message"] == "NCCL_ALGO is unset on rank 0; Tree on rank 1"
    assert "wrong in 1 places" in found["allreduce"]["message"]


def doctor_with_an_absent_rank(path):
    if os.environ["HOROVOD_RANK"] == "1":
        threading.Event().wait()
    sys.argv = ["hvtrain", "doctor", "--output", path, "--timeout", "20"]
    main()


@EXHAUSTIVE
def test_a_rank_that_never_joins_is_a_finding(tmp_path):
    path = tmp_path / "doctor.json"
    assert launch("gloo", 2, *on_ranks(doctor_with_an_absent_rank, path), check=False).returncode
    found = by_check(path)
    assert "joining the other ranks took over 20 s" in found["hang"]["message"]
    assert found["versions"]["status"] == "ok"


def test_a_horovod_that_crashes_under_its_launcher_still_leaves_findings(tmp_path):
    path = broken_horovod(tmp_path, "import os\nos.kill(os.getpid(), 9)")
    environment = {"PYTHONPATH": path, "HOROVOD_SIZE": "2", "HOROVOD_RANK": "1"}
    ended = launch("alone", 1, "-m", "hvtrain", "doctor", "--json", env=environment, check=False)
    assert ended.returncode == 2
    (tmp_path / "out.json").write_text(re.search(r"^\{.*", ended.output, re.MULTILINE)[0])
    found = by_check(tmp_path / "out.json")
    assert "signal 9; it was built for torch 2.1.0" in found["horovod"]["message"]
    assert found["horovod"]["ranks"] == [1]
    assert (found["copies"]["status"], found["allreduce"]["status"]) == ("ok", "skipped")


@EXHAUSTIVE
def test_a_horovod_without_its_extension_does_not_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", broken_horovod(tmp_path, ""))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "horovod", raising=False)
    assert "extension is missing" in probe_horovod().failure


def test_a_torch_that_does_not_load_is_a_finding(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open')")
    environment = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}"}
    ended = launch("alone", 1, "-m", "hvtrain", "doctor", env=environment, check=False)
    assert ended.returncode == 2
    assert "torch does not load: libcudnn.so.9" in ended.output


@pytest.mark.parametrize(
    ("build", "situation", "expected"),
    [
        (None, {}, "warning horovod: not installed"),
        (None, {"is_needed": True}, "error horovod: not installed"),
        (Build("2.11.0", ("Gloo",)), {}, "error horovod: built for torch 2.11.0"),
        (Build("2.13.0", ("Gloo",)), {"gpus": 2}, "error horovod: built without CUDA"),
        (Build("2.13.0", ("Gloo", "CUDA")), {"gpus": 2}, "warning horovod: built without NCCL"),
        (Build("2.13.0", ("MPI",)), {"has_mpi4py": False}, "warning horovod: mpi4py"),
    ],
)
def test_horovods_build_is_judged_against_the_machine(build, situation, expected):
    situation = {"gpus": 0, "is_needed": False, "has_mpi4py": True} | situation
    [trouble] = troubles(judge_horovod(build, "2.13.0", **situation))
    assert trouble.startswith(expected)


@pytest.mark.parametrize(
    ("gpus", "architectures", "expected"),
    [
        ([A100, A100._replace(number=1)], ["sm_80"], None),
        ([A100._replace(capability=(8, 9))], ["sm_80"], None),
        ([A100._replace(capability=(12, 0))], ["sm_90a", "compute_100"], None),
        ([A100], ["sm_70", "sm_86", "sm_100"], "error gpus: cuda:0, A100 (capability 8.0), has no"),
        ([A100, T4], ["sm_75", "sm_80"], "warning gpus: mixed GPU generations"),
        ([T4._replace(has_watchdog=True)], ["sm_75"], "warning display-watchdog: cuda:1"),
        ([T4._replace(has_watchdog=None)], ["sm_75"], "skipped display-watchdog"),
    ],
)
def test_gpus_are_judged(gpus, architectures, expected):
    found = troubles(judge_gpus(gpus, architectures))
    assert [trouble.startswith(expected) for trouble in found] == [True] * bool(expected)


def test_gpus_that_torch_cannot_use_and_an_old_torch_are_named():
    assert judge_absence(0, None).status == "ok"
    assert "CPU build" in judge_absence(2, None).remedy
    assert "CUDA 13.0" in judge_absence(2, "13.0").remedy
    assert judge_versions({"torch": "2.9.1+cpu"}).status == "error"


@pytest.mark.parametrize(
    ("hosts", "shares", "expected"),
    [
        ("ab", [[A100], [A100]], None),
        ("aa", [[A100], [A100]], "ranks 0 and 1 share cuda:0 of a"),
        ("ab", [[A100], []], "no GPU for rank 1"),
        ("ab", [[A100], [T4]], "mixed GPU generations: A100 (capability 8.0) on rank 0; T4"),
    ],
)
def test_the_ranks_gpus_are_compared(hosts, shares, expected):
    found = troubles(judge_placement(hosts, json.loads(json.dumps(shares))))
    assert [expected in trouble for trouble in found] == [True] * bool(expected)


def test_one_link_that_flips_a_bit_is_named(monkeypatch):
    honest = SimulatedDevice.copy_from

    def faulty(self, tensor, source):
        if (source.name, self.name) == ("cpu:2", "cpu:0"):
            source.current_stream().synchronize()
            tensor[-1] ^= 1
        return honest(self, tensor, source)

    monkeypatch.setattr(SimulatedDevice, "copy_from", faulty)
    broken, rest = check_copies(["cpu"] * 3, lambda _: None)
    assert broken.message.startswith("a copy from cpu:2 to cpu:0 changed 1 of 4,096 bytes, but")
    assert "IOMMU" in broken.remedy
    assert rest.message.startswith("5 of 6 routes")


def test_the_apex_of_pypi_is_named(tmp_path, monkeypatch):
    Path(tmp_path, "apex").mkdir()
    Path(tmp_path, "apex/__init__.py").write_text("from pyramid import session")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip uninstall apex" in judge_apex().remedy


@pytest.mark.gpu
def test_real_gpus_answer_the_queries_and_copy_intact():
    gpus = query_gpus()
    assert len(gpus) == torch.cuda.device_count()
    assert all(gpu.has_watchdog is not None for gpu in gpus)
    assert not troubles(check_copies(["cuda:0", f"cuda:{len(gpus) - 1}"], lambda _: None))
