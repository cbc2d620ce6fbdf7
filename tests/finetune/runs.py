"""Run a fine-tune in this process or on a pool's ranks, and look at what it did."""

import json
import logging
from pathlib import Path
from unittest import mock

import torch
import transformers

from hvtrain.finetune.train import train
from hvtrain.monitoring.monitor import Monitor


def train_and_record(options):
    """On rank 0, each step's loss and gradient norm."""
    steps = []
    show = Monitor.step

    def note(monitor, result, *others):
        steps.append((result.loss, result.grad_norm))
        show(monitor, result, *others)

    logger = logging.getLogger("hvtrain")
    level = logger.level
    logger.setLevel(logging.INFO)
    try:
        with mock.patch.object(Monitor, "step", note):
            train(options)
    finally:
        logger.setLevel(level)
    return steps


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def weights_of(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def validations_of(folder):
    return json.loads((Path(folder) / "log/run.json").read_text())["validations"]
