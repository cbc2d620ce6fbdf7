import csv
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hvtrain
from hvtrain.uniter.commands.check import check
from hvtrain.uniter.commands.infer import infer
from hvtrain.uniter.commands.preflight import open_data
from hvtrain.uniter.commands.train import build_trainer
from hvtrain.uniter.config.inference import load_inference
from hvtrain.uniter.config.loading import load_options
from hvtrain.uniter.data.loader import Update
from hvtrain.uniter.data.prefetch import as_tensors
from hvtrain.uniter.data.source import Draw
from hvtrain.uniter.optim import learning_rate
from tests.pool import Ranks, on_pool
from tests.uniter.reference import CASES, REFERENCE, ROOT, Case, needs_reference, task_of

pytestmark = needs_reference


def assert_same_inputs(ours, theirs):
    """Ours are theirs with the padding taken out."""
    is_token, is_region = theirs["input_ids"] != 0, theirs["img_pos_feat"].any(2)
    defaults = {
        "txt_type_ids": torch.zeros_like(theirs["input_ids"]),
        "img_type_ids": torch.ones(is_region.shape, dtype=torch.int64),
    }
    theirs = defaults | theirs
    for name in ("input_ids", "position_ids", "txt_type_ids"):
        assert torch.equal(ours[name], theirs[name].expand_as(is_token)[is_token]), name
    for name in {"img_feat", "img_pos_feat", "img_type_ids", "img_masks"} & {*theirs, *ours}:
        assert torch.equal(ours[name], theirs[name][is_region]), name
    mask = theirs["attn_masks"].bool()
    assert torch.equal(ours["layout"]["mask"], mask)
    # Number the tokens and then the regions, and let their gather_index put the numbers in order.
    numbers = torch.full((len(mask), is_token.shape[1] + is_region.shape[1]), -1)
    numbers[:, : is_token.shape[1]][is_token] = torch.arange(is_token.sum())
    numbers[:, is_token.shape[1] :][is_region] = is_token.sum() + torch.arange(is_region.sum())
    assert torch.equal(ours["order"], numbers.gather(1, theirs["gather_index"])[mask])


@pytest.mark.parametrize("name", CASES)
def test_the_batch_is_the_originals(name):
    case = Case(name)
    (inputs, target), theirs = case.microbatch, case.batch
    assert_same_inputs(inputs, theirs)
    if name == "mlm":
        assert torch.equal(target["labels"], theirs["txt_labels"][theirs["txt_labels"] != -1])
    elif "img_masks" in theirs:
        [ours] = [target[key] for key in target.keys() - {"weights", "ids"}]
        assert torch.equal(
            ours.float(), theirs.get("feat_targets", theirs.get("label_targets")).float()
        )
        picked = inputs["layout"]["slots"][inputs["layout"]["picks"]]
        assert torch.equal(picked, theirs["img_mask_tgt"].flatten().nonzero().flatten())
    elif name != "itm":
        [ours] = [target[k] for k in ("scores", "labels", "region", "is_right") if k in target]
        assert torch.equal(ours.flatten(), theirs["targets"].flatten())
    if "sampler_lens" in case.spec:
        lengths = [part.epoch(np.random.default_rng())[1][key] for part, key in case.places]
        assert lengths == case.spec["sampler_lens"]


@pytest.mark.parametrize(("name", "stages"), [("vqa", 2), *((n, s) for n in CASES for s in (1, 3))])
def test_scores_loss_and_gradients_are_the_originals(name, stages):
    case = Case(name)
    pipe = case.check_through(devices=["cpu"] * stages)
    assert pipe.num_stages == stages
    assert {name for name, _ in pipe.named_parameters()} == set(case.spec["grad_norms"])


@on_pool(Ranks("mpi", 3, stages=3))
@pytest.mark.parametrize("name", CASES)
def test_they_are_the_originals_with_one_rank_per_stage(job, name, monkeypatch):
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    case = Case(name)
    owned = job.gather([name for name, _ in case.check_through().named_parameters()])
    assert {name for names in owned for name in names} == set(case.spec["grad_norms"])


def test_transport_distances_are_the_originals():
    case = Case("pretrain-itm")
    inputs, target = case.microbatch
    _, states = case.task.build_model()(**inputs)
    distances = case.objective.distances(states, target)
    torch.testing.assert_close(distances[target["labels"] == 1], case.tensors["ot_pos"])
    torch.testing.assert_close(distances[target["labels"] == 0], case.tensors["ot_neg"])


@pytest.mark.parametrize("flags", [{}, {"pipeline_microbatches": 3}, {"join_batches": False}])
def test_five_updates_through_two_stages_follow_the_original(flags):
    spec = json.loads((REFERENCE / "trajectory/vqa.json").read_text())
    stored = load_file(REFERENCE / "trajectory/vqa.safetensors")
    databases = {
        "val_txt_db": str(REFERENCE / "txt/vqa.db"),
        "val_img_db": str(REFERENCE / "img/coco"),
    }
    spec["options"] |= databases | {"train_batch_size": 256} | flags
    task = task_of(spec, "vqa")
    loader = open_data(task).loader
    [source] = loader.sources
    batches = []
    for number, ids in enumerate(spec["batch_example_ids"]):
        keys = np.array([source.examples.parts[0].corpus.ids.index(i) for i in ids])
        batches.append(source.load(Draw(keys, [0])))
        inputs, _ = as_tensors(source.objective.collate(batches[-1]))
        prefix = f"batch{number}."
        assert_same_inputs(inputs, {k.removeprefix(prefix): v for k, v in stored.items()})

    pipe = hvtrain.Pipeline(task.build_model(), ["cpu", "cpu"], split=["uniter.encoder.layer.2"])
    initial = {name: value.clone() for name, value in pipe.state_dict().items()}
    trainer = build_trainer(pipe, task, loader)
    for update in spec["updates"]:
        result = trainer.step(Update(loader, 0, [batches[n] for n in update["batches"]].copy))
        assert result.loss == pytest.approx(sum(update["losses"]), rel=1e-5)
        assert result.grad_norm == pytest.approx(update["grad_norm"], rel=1e-4)
        assert learning_rate(result.step, task.options) == pytest.approx(update["lr"])
    for name, final in pipe.state_dict().items():
        is_noise = name.endswith("key.bias")  # its gradient is rounding, which Adam magnifies
        expected = pytest.approx(spec["final_param_norms"][name], rel=1e-3 if is_noise else 1e-4)
        assert final.norm().item() == expected, name
        if not is_noise:
            change = (final - initial[name]).norm().item()
            assert change == pytest.approx(spec["final_change_norms"][name], rel=1e-4), name


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("name", ["vqa", "vqa_test", "nlvr2"])
def test_infer_gives_the_originals_results_on_its_output_folders(name, stages, tmp_path):
    spec = json.loads((REFERENCE / "expected/summary.json").read_text())[name]
    flags = {key: str(REFERENCE / spec[key]) for key in ("txt_db", "img_db")}
    flags |= {"compressed_db": spec["compressed_db"], "pipeline_stages": stages, "n_workers": 0}
    flags |= {"output_dir": str(tmp_path), "batch_size": 256}
    expected = (REFERENCE / spec["results"]).read_text()
    if name == "nlvr2":
        flags |= {"train_dir": str(REFERENCE / spec["run"]), "ckpt": str(spec["step"])}
        [scalars] = infer(load_inference(flags))
        written = (tmp_path / "results.csv").read_text()
        assert sorted(csv.reader(written.split())) == sorted(csv.reader(expected.split()))
    else:
        for folder in ("log", "ckpt"):
            shutil.copytree(REFERENCE / spec["run"] / folder, tmp_path / folder)
            (tmp_path / folder).chmod(0o755)
        [scalars] = infer(load_inference(flags | {"checkpoint": str(spec["step"])}))
        written = (tmp_path / f"results_test/results_{spec['step']}_all.json").read_text()
        assert sorted(json.loads(written), key=str) == sorted(json.loads(expected), key=str)
    validation = {k.replace("val_", ""): v for k, v in spec.get("validation", {}).items()}
    assert scalars == pytest.approx(validation, rel=1e-5)


def test_the_originals_21_configs_pass_the_check_unchanged(caplog):
    tasks = {}
    for path in sorted((ROOT / "configs").glob("*train*.json")):
        options = load_options(path)
        findings = list(check(options, with_data=False))
        assert ("24 layers" in findings[0]) == ("large" in path.name)
        tasks.setdefault(options.task, []).append(path.name)
    assert {task: len(names) for task, names in tasks.items()} == {
        **{"pretrain": 3, "pretrain_vcr": 2, "itm": 1, "itm_hard_negatives": 4},
        **{"nlvr2": 2, "re": 3, "vcr": 2, "ve": 2, "vqa": 2},
    }
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
