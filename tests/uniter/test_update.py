"""A whole update through `hvtrain train`: its cost, and what it does about memory and bad data."""

import json

import numpy as np
import pytest
import torch

import hvtrain
from benchmarks.operations import OperationCounter
from hvtrain.monitoring.monitor import Monitor
from hvtrain.uniter.commands.train import train
from hvtrain.uniter.data.writers import write_image_db
from hvtrain.uniter.model.encoder import SelfAttention
from tests.toys import assert_identical
from tests.uniter.small_data import ARCHITECTURE, IMAGES, RULE, dump, options_of, random_image


def test_an_update_of_12_layers_and_5_batches_takes_at_most_1500_operations(
    data, tmp_path, monkeypatch
):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    model = dump(tmp_path / "model.json", ARCHITECTURE | {"num_hidden_layers": 12})
    flags = {"model_config": str(model), "gradient_accumulation_steps": 5, "dropout": 0.1}
    totals = []
    monkeypatch.setattr(Monitor, "step", lambda *_: totals.append(counter.total))
    with OperationCounter() as counter:
        train(options_of(data, "vqa", output_dir=str(tmp_path / "run"), **flags))
    assert 500 < max(np.diff(totals)) <= 1500


@pytest.mark.parametrize("flags", [{}, {"n_workers": 1}, {"join_batches": False}])
def test_an_update_that_does_not_fit_is_cut_finer_once_and_for_all(
    flags, data, tmp_path, monkeypatch
):
    def run(name, stop_at=None):
        def step(monitor, result, *rest):
            if result.step == stop_at:
                (tmp_path / name / "STOP").touch()

        monkeypatch.setattr(Monitor, "step", step)
        train(options_of(data, "vqa", output_dir=str(tmp_path / name), **flags))
        return torch.load(tmp_path / name / "ckpt/model_step_4.pt", weights_only=True)

    def cramped(attention, states, layout):
        if attention.training and len(states) > 100:
            failures.append(len(states))
            raise torch.OutOfMemoryError("full")
        return forward(attention, states, layout)

    flags = flags | {"num_train_steps": 4, "dropout": 0, "optim": "adamw"}
    roomy, failures, forward = run("roomy"), [], SelfAttention.forward
    monkeypatch.setattr(SelfAttention, "forward", cramped)
    unbroken = run("cramped")
    torch.testing.assert_close(unbroken, roomy, rtol=1e-3, atol=1e-3)
    [report] = (json.loads(path.read_text()) for path in tmp_path.glob("cramped/faults/*.json"))
    assert (report["kind"], report["step"], report["fatal"]) == ("out-of-memory", 1, False)
    tries = len(failures)
    assert 2**tries == report["evidence"]["shrink"]
    with pytest.raises(SystemExit):
        run("stopped", stop_at=1)
    assert_identical(run("stopped"), unbroken)
    assert len(failures) == 2 * tries


def test_bad_input_is_traced_to_its_example_image_and_database(data, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    images = {f"{n}.npz": random_image(rng, 2 + n % 4) for n in range(IMAGES)}
    images["7.npz"]["features"][0, 0] = np.nan
    with monkeypatch.context() as careless:  # our own writer would refuse it
        careless.setattr(np, "isfinite", lambda array: np.ones(np.shape(array), bool))
        write_image_db(tmp_path / "images", images.items(), RULE)
    flags = {"train_img_dbs": [str(tmp_path / "images")], "output_dir": str(tmp_path / "run")}
    with pytest.raises(hvtrain.TrainingFault) as raised:
        train(options_of(data, "vqa", **flags))
    report = raised.value.report
    assert report["kind"] == "bad-input"
    named = [
        n
        for n in range(61)
        if f"example '{n}' of {data / 'vqa.db'}, in image '7.npz' of {tmp_path / 'images'}"
        in report["message"]
    ]
    assert named, report["message"]
    assert all(n % IMAGES == 7 for n in named)
