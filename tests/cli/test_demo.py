import json
import re

import numpy as np
import pytest

from hvtrain import InputError
from hvtrain.uniter.commands.demo import demo
from hvtrain.uniter.commands.digits import draw_scenes
from tests.launch import launch

OTHER_LAUNCHERS = [("gloo", 2, "horovod"), ("torchrun", 2, "torch"), ("alone", 1, "local")]


@pytest.mark.parametrize(
    ("launcher", "ranks", "engine"),
    [
        ("mpi", 2, "horovod"),
        *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in OTHER_LAUNCHERS),
    ],
)
def test_the_demo_learns_to_read_the_images(launcher, ranks, engine, tmp_path):
    command = ["-m", "hvtrain", "demo", "--output_dir", tmp_path / "démo run"]
    ended = launch(launcher, ranks, *command, env={"HVTRAIN_CHECK_STREAMS": "0"})
    summary = json.loads((tmp_path / "démo run/summary.json").read_text())
    assert summary["accuracy"] >= 0.9
    assert summary["shuffled_accuracy"] == pytest.approx(0.1, abs=0.04)
    assert (summary["engine"], summary["replicas"], summary["stages"]) == (engine, ranks, 2)
    assert len(re.findall(r"\[#{20}\] (\d+)/\1 ", ended.output)) == 1
    assert "\x1b" not in ended.output


def test_no_handwriting_is_in_both_training_and_validation():
    scenes = draw_scenes(1797, np.random.default_rng(0))
    assert not set(scenes["train"].flat) & set(scenes["val"].flat)


def test_the_demo_leaves_a_folder_of_other_files_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        demo(tmp_path, {})
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
