"""`watch` under accelerate, transformers' Trainer and Lightning."""

import gc
import json
from contextlib import nullcontext

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import hvtrain
from hvtrain.integrations.lightning import WatchCallback as LightningWatch
from hvtrain.integrations.transformers import WatchCallback as TransformersWatch
from tests.launch import launch
from tests.pool import JOINED_BY_THE_USER, Ranks, on_pool
from tests.toys import WIDTH, assert_identical, mlp, sgd
from tests.watching.loops import assert_report, batches, log_of_negative, root_of_zero

TRAPS = [(log_of_negative, "forward"), (root_of_zero, "backward")]
STEPS = 3  # of two micro-batches each
BACKWARD = torch.autograd.backward
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True, scope="module")
def no_garbage():
    """Lightning's takes two collections to free, which would upset tests that count tensors."""
    yield
    gc.collect()
    gc.collect()


def place():
    job = hvtrain.init()
    return job.rank, job.size


def inject(module, trap):
    """From the fourth call on, which is the second of step 2, on the last rank's batch alone."""
    (rank, size), seen = place(), []

    def hook(_module, args, output):
        seen.append(args[0].detach().clone())
        if rank == size - 1 and len(seen) >= 4 and torch.equal(seen[3], args[0]):
            return trap(output)
        return None

    module.register_forward_hook(hook)


def assert_located(run, phase, module):
    with pytest.raises(hvtrain.TrainingFault) as caught:
        run()
    where = {"step": 2, "ranks": [place()[1] - 1], "microbatch": 1, "module": module}
    assert_report(caught.value.report, f"nonfinite-{phase}", **where)
    assert torch.autograd.backward is BACKWARD
    return caught.value.report


def vectors():
    return [batch for step in range(STEPS) for batch in batches(step, 2, place()[0])]


def noisy_mlp():
    return mlp().append(nn.Dropout(0.2))


def plain_loop(
    model, data, loss_fn=lambda model, batch: functional.mse_loss(model(batch[0]), batch[1])
):
    optimizer, shared = sgd(model.parameters()), place()[1] > 1
    called = DistributedDataParallel(model) if shared else model
    for index, batch in enumerate(data):
        with called.no_sync() if shared and index % 2 == 0 else nullcontext():
            (loss_fn(called, batch) / 2).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def accelerated(model, precision="no", watched=True):
    AcceleratorState._reset_state()
    accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
    prepared, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    assert isinstance(prepared, DistributedDataParallel) == (place()[1] > 1)
    with hvtrain.watch(prepared, optimizer) if watched else nullcontext():
        for inputs, target in vectors():
            with accelerator.accumulate(prepared):
                accelerator.backward(functional.mse_loss(prepared(inputs), target))
                optimizer.step()
                optimizer.zero_grad()
    AcceleratorState._reset_state()
    return model.state_dict()


def test_accelerate():
    assert_identical(accelerated(noisy_mlp()), plain_loop(noisy_mlp(), vectors()))
    assert_identical(*(accelerated(noisy_mlp(), "bf16", watched) for watched in (True, False)))
    for trap, phase in TRAPS:
        inject((model := noisy_mlp())[2][0], trap)
        assert_located(lambda model=model: accelerated(model), phase, "2.0")


def gpt2(dropout):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **rates))


def hugging_face(model, folder, callbacks, **options):
    """Returns the batches that this rank drew."""
    tokens = torch.randint(32, (48, 8), generator=torch.Generator().manual_seed(0))
    options = {"max_grad_norm": 0, "save_strategy": "no"} | options
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        lr_scheduler_type="constant",
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    labels = tokens.index_fill(1, torch.tensor(0), -100)  # or the Trainer would count that one too
    data, drawn = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)], []
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data[:8],
        optimizers=(sgd(model.parameters()), None),
        callbacks=callbacks,
    )
    with model.transformer.wte.register_forward_pre_hook(lambda _, args: drawn.append(args[0])):
        trainer.train()
    return drawn


def test_transformers(tmp_path):
    drawn = hugging_face(model := gpt2(0.0), tmp_path, [TransformersWatch()])
    plain = plain_loop(gpt2(0.0), drawn, lambda model, ids: model(ids, labels=ids).loss)
    torch.testing.assert_close(model.state_dict(), plain)  # the Trainer sums, and then divides

    options = {"max_grad_norm": 0.1, "gradient_checkpointing": True, "eval_steps": 2}
    options |= {"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 2}
    ends = []
    for callbacks in ([], [TransformersWatch()]):
        hugging_face(model := gpt2(0.1), tmp_path, callbacks, **options)
        ends.append(model.state_dict())
    assert_identical(*ends)

    for trap, phase in TRAPS:
        inject((model := gpt2(0.1)).transformer.h[1].mlp.act, trap)
        report = assert_located(
            lambda model=model: hugging_face(model, tmp_path, [TransformersWatch()]),
            phase,
            "transformer.h.1.mlp.act",
        )
        saved = tmp_path / f"_hvtrain/faults/step-00000002-nonfinite-{phase}.json"
        assert json.loads(saved.read_text()) == report


def test_a_block_that_an_error_left_open_is_ended_by_the_next_run(tmp_path):
    (model := gpt2(0.0)).lm_head.register_forward_hook(lambda *_: {}["lost"])
    with pytest.raises(KeyError):
        hugging_face(model, tmp_path, [TransformersWatch()])
    hugging_face(gpt2(0.0), tmp_path, [TransformersWatch()])
    assert torch.autograd.backward is BACKWARD
    assert not model._forward_hooks


def test_the_trainers_data_parallel_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(hvtrain.InputError, match="torchrun"):
        TransformersWatch().on_train_begin(arguments, None, None)


class Regression(lightning.LightningModule):
    def __init__(self, whole):
        super().__init__()
        self.body, self.whole = noisy_mlp(), whole

    def forward(self, x):
        return self.body(x)

    def training_step(self, batch, _):
        inputs, target = batch
        output = self(inputs) if self.whole else self.body[3:](self.body[:3](inputs))
        loss = functional.mse_loss(output, target)
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return sgd(self.parameters())


class Adversarial(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.critic, self.automatic_optimization = mlp(), mlp(2, seed=1), False

    def forward(self, noise):
        return self.maker(noise)

    def training_step(self, batch, _):
        making, judging = self.optimizers()
        fake = self(torch.randn(8, WIDTH))
        self.update(judging, lambda: self.critic(fake.detach()) - self.critic(batch[0]))
        self.update(making, lambda: -self.critic(fake))

    def update(self, optimizer, scores):
        with self.toggled_optimizer(optimizer):
            optimizer.zero_grad()
            self.manual_backward(scores().mean())
            optimizer.step()

    def configure_optimizers(self):
        return sgd(self.maker.parameters()), sgd(self.critic.parameters())


def fit(module, folder, callbacks, strategy="ddp", **options):
    size = place()[1]
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy=strategy if size > 1 else "auto",
        max_epochs=1,
        accumulate_grad_batches=1 + module.automatic_optimization,
        default_root_dir=folder,
        callbacks=callbacks,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    # With a generator of its own, the loader leaves the dropout masks those of the plain loop.
    trainer.fit(module, DataLoader(vectors(), batch_size=None, generator=torch.Generator()))
    return module


@pytest.mark.parametrize("whole", [True, False])
def test_lightning(tmp_path, whole):
    watched = fit(Regression(whole), tmp_path, [LightningWatch()]).body.state_dict()
    assert_identical(watched, plain_loop(noisy_mlp(), vectors()))
    for trap, phase in TRAPS:
        inject((module := Regression(whole)).body[2][0], trap)
        assert_located(
            lambda module=module: fit(module, tmp_path, [LightningWatch()], precision="bf16-mixed"),
            phase,
            "body.2.0",
        )
        assert (tmp_path / f"faults/step-00000002-nonfinite-{phase}.json").exists()


def test_lightning_with_two_optimizers(tmp_path):
    def run(module, *callbacks):
        return fit(module, tmp_path, [*callbacks], "ddp_find_unused_parameters_true").state_dict()

    assert_identical(run(Adversarial(), LightningWatch()), run(Adversarial()))
    for trap, phase in TRAPS:
        inject((module := Adversarial()).maker[2][0], trap)
        with pytest.raises(hvtrain.TrainingFault) as caught:
            run(module, LightningWatch())
        assert_report(caught.value.report, f"nonfinite-{phase}", step=4, module="maker.2.0")


on_two_ranks = on_pool(Ranks("torchrun", 2, env=JOINED_BY_THE_USER))


@on_two_ranks
def test_accelerate_on_two_ranks(job):
    test_accelerate()


@on_two_ranks
def test_transformers_on_two_ranks(job, tmp_path):
    test_transformers(tmp_path)


@on_two_ranks
@pytest.mark.parametrize("whole", [True, False])
def test_lightning_on_two_ranks(job, tmp_path, whole):
    test_lightning(tmp_path, whole)


@on_two_ranks
def test_lightning_with_two_optimizers_on_two_ranks(job, tmp_path):
    test_lightning_with_two_optimizers(tmp_path)


def test_watch_imports_none_of_these_libraries():
    hide = "sys.modules.update(dict.fromkeys(['accelerate', 'lightning', 'transformers']))"
    code = f"import sys; {hide}; from hvtrain import integrations, watch"
    launch("alone", 1, "-c", code)
