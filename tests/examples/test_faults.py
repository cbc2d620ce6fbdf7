"""Each script in examples/faults gives the verdict that it promises."""

import json

import pytest

from tests.faults import assert_fault
from tests.launch import ROOT, launch

FOLDER = ROOT / "examples/faults"
# script: (ranks, kind, the report's other fields)
VERDICTS = {
    "broken_link": (1, "transfer-corrupt", {"stage": 1, "microbatch": 0, "phase": "forward"}),
    "nan_gradient": (2, "nonfinite-backward", {"step": 3, "ranks": [1], "module": "length"}),
    "diverging_replicas": (2, "replica-divergence", {"step": 3, "module": "0.weight"}),
    "out_of_memory": (2, "out-of-memory", {"step": 2, "ranks": [1], "phase": "backward"}),
    "launch_timeout": (1, "device-error", {"stage": 1, "microbatch": 2, "phase": "forward"}),
}


@pytest.mark.parametrize("script", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_the_verdict_is_printed_and_saved(script, tmp_path):
    ranks, kind, fields = VERDICTS[script.stem]
    as_users_run = {"HVTRAIN_CHECK_STREAMS": "0"}
    launcher = "mpi" if ranks > 1 else "alone"
    ended = launch(launcher, ranks, script, tmp_path, env=as_users_run, check=False)
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("faults/*.json")]
    assert len(reports) == 1, ended.output
    fatal = kind != "out-of-memory"
    assert_fault(reports[0], kind, fatal=fatal, **fields)
    assert f"{kind}: {reports[0]['message']}" in ended.output
    assert ended.returncode == int(fatal)
    assert "skipped: True" not in ended.output
