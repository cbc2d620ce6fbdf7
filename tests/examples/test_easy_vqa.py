import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.launch import ROOT

pytest.importorskip("easy_vqa")
Image = pytest.importorskip("PIL.Image")
EXAMPLE = ROOT / "examples/easy_vqa"


def test_the_second_region_is_the_shape(tmp_path):
    image = Image.new("RGB", (64, 64), "white")
    image.paste("red", (16, 8, 48, 32))
    image.save(tmp_path / "shape.png")
    regions = runpy.run_path(str(EXAMPLE / "convert.py"))["regions_of"](tmp_path / "shape.png")
    np.testing.assert_array_equal(regions["norm_bb"], [[0, 0, 1, 1], [0.25, 0.125, 0.75, 0.5]])
    np.testing.assert_array_equal(regions["features"][1], [1, -1, -1] * 64)


@pytest.mark.exhaustive
@pytest.mark.timeout(1200)
def test_the_documented_run_beats_the_question_only_baseline(tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HVTRAIN_CHECK_STREAMS": "0", "OMP_NUM_THREADS": "1"}
    command = ["sh", EXAMPLE / "run.sh", tmp_path / "l'été 1"]
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    model, blind = map(float, re.findall(r"([\d.]+)% \([\d,]+ of 9,673\)", ended.stdout))
    assert model > 95
    assert 60 < blind < 70
