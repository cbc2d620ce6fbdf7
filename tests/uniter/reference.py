"""Results that the original UNITER computed, and the same cases run here."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import hvtrain
from hvtrain.uniter.config.options import OPTIONS_OF_TASK
from hvtrain.uniter.data.batch import Example
from hvtrain.uniter.data.corpus import Shard
from hvtrain.uniter.data.prefetch import as_tensors
from hvtrain.uniter.tasks.registry import make_task

ROOT = Path(os.environ.get("HVTRAIN_REFERENCE", "unset"))
REFERENCE = ROOT / "reference"
needs_reference = pytest.mark.skipif(
    "HVTRAIN_REFERENCE" not in os.environ, reason="HVTRAIN_REFERENCE is unset"
)
CASES = [
    *("vqa", "ve", "nlvr2-paired", "nlvr2-triplet", "nlvr2-paired-attn", "itm", "re", "re-mlp2"),
    *("vcr", "mlm", "mrfr", "mrc", "mrckl", "pretrain-itm"),
]


def task_of(spec, name):
    txt = str(REFERENCE / spec["txt_db"])
    img = ";".join(str(REFERENCE / part) for part in spec["img_db"].split(";"))
    values = {
        "task": name,
        "model_config": str(REFERENCE / "model.json"),
        "checkpoint": str(REFERENCE / spec["checkpoint"]),
        **{
            "train_txt_db": txt,
            "train_txt_dbs": [txt],
            "train_img_db": img,
            "train_img_dbs": [img],
        },
        "train_datasets": [{"name": "a", "db": [txt], "img": [img], "tasks": [spec.get("task")]}],
        **spec["options"],
    }
    schema = OPTIONS_OF_TASK[name]
    options = schema.parse({k: v for k, v in values.items() if k in schema.known_keys()}, name)
    return make_task(options, Shard())


class Case:
    def __init__(self, name):
        self.name = name
        self.spec = json.loads((REFERENCE / "cases" / f"{name}.json").read_text())
        self.tensors = load_file(REFERENCE / "cases" / f"{name}.safetensors")
        self.batch = {k.removeprefix("batch."): v for k, v in self.tensors.items()}
        self.task = task_of(self.spec, self.spec["script"].removeprefix("train_")[:-3])
        [self.source] = self.task.training_sources()
        self.objective = self.source.objective
        self.places = [self._find(example_id) for example_id in self.spec["example_ids"]]
        self.examples = [self._load(number) for number in range(len(self.places))]
        self.microbatch = as_tensors(*self.objective.pack([self.examples]))

    def _find(self, example_id):
        text_id, subtask = example_id if isinstance(example_id, list) else (example_id, "qa")
        part = self.source.examples.parts[["qa", "qar"].index(subtask)]
        return part, part.corpus.ids.index(text_id)

    def _load(self, number):
        """The example from the databases, with the original's random draws in place of ours."""
        (part, key), rng = self.places[number], np.random.default_rng(0)
        if self.name == "itm":
            rows = 1 + 2 * self.spec["options"]["negative_size"]
            return Example("", part.rows(map(tuple, self.spec["rows"][rows * number :][:rows])))
        if self.name == "pretrain-itm":
            key = key * len(part.images) + part.images.index(self.spec["rows"][number][1])
        example = part.load(key, rng)
        row = example.rows[0]
        if "img_masks" in self.batch:
            hidden = self.batch["img_masks"][number, : len(row.regions.boxes)]
            return example._replace(label=hidden.numpy())
        if self.name == "mlm":
            tokens = self.batch["input_ids"][number, : len(row.tokens)].tolist()
            labels = self.batch["txt_labels"][number, : len(row.tokens)].tolist()
            assert _unmasked(row.tokens, example.label) == _unmasked(tokens, labels)
            return Example("", [row._replace(tokens=tokens)], labels)
        return example

    def scores(self, output):
        if self.name == "vcr":
            return output[:, 1:]
        if self.name.startswith("re"):
            return self.objective.scores(output, self.microbatch.target)
        return output[0] if self.name == "pretrain-itm" else output

    def check_through(self, **placement):
        pipe = hvtrain.Pipeline(self.task.build_model(), **placement)
        batch = hvtrain.Microbatches([self.microbatch], weights=[1.0])
        if (output := pipe(batch)) is not None:
            expected = self.tensors["scores"]
            torch.testing.assert_close(self.scores(output), expected, rtol=1e-5, atol=2e-5)
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0)
        result = hvtrain.Trainer(pipe, optimizer, self.objective.loss).step(batch)
        assert result.loss == pytest.approx(self.spec["loss"], rel=2e-5)
        norms = self.spec["grad_norms"]
        assert result.grad_norm == pytest.approx(
            np.linalg.norm([*filter(None, norms.values())]), 2e-5
        )
        for name, parameter in pipe.named_parameters():
            if norms[name] is None:
                assert parameter.grad is None, name
            else:
                assert parameter.grad.norm().item() == pytest.approx(norms[name], 2e-5, 1e-5), name
        return pipe


def _unmasked(tokens, labels):
    return [token if label == -1 else label for token, label in zip(tokens, labels, strict=True)]
