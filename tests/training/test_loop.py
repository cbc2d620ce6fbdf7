"""The recipes that people write, each against a plain loop, and the slips that are refused."""

import copy
import logging
import os
import pty
import random
import sys
import termios

import pytest
import torch
from torch import nn
from torch.nn import functional

import hvtrain
from hvtrain.job import current_job
from tests.faults import assert_fault, break_forward, fault_of
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, Oracle, assert_close, make_trainer, mlp, sgd, vector_batch


def batches_of(step, examples=8):
    return [vector_batch(10 * step + r, examples + r) for r in range(current_job().replicas)]


def runs_for_epochs(job, _):
    oracle = Oracle(model := mlp())
    trainer, steps = make_trainer(model), [batches_of(step) for step in range(3)]
    steps[2] = steps[2][:1]  # the other replicas run out sooner
    trainer.fit([own[job.replica] for own in steps if len(own) > job.replica], epochs=2)
    for own in steps * 2:
        oracle.step(*own)
    assert trainer.steps_done == 6
    oracle.assert_same_weights(trainer.pipe)


def stops_from_one_rank(job, folder):
    def on_step(result):
        if result.step == 3:
            trainer.stop()

    trainer, loader = make_trainer(mlp(), output_dir=folder / "stop"), [vector_batch(job.replica)]
    trainer.fit(loader, 100, on_step if job.rank == job.size - 1 else None)
    assert trainer.steps_done == 3
    assert [path.name for path in folder.glob("stop/checkpoints/*")] == ["step-00000003"]
    trainer.fit(loader, 5)
    assert trainer.steps_done == 5


def averages_named_parts(job, _):
    def loss_fn(output, target):
        size, error = output.abs().mean(), functional.mse_loss(output, target)
        return {"loss": (error + size) * len(target), "count": len(target), "size": size, "one": 1}

    oracle = Oracle(model := mlp(), lambda *pair: tuple(loss_fn(*pair).values())[:2])
    batches = batches_of(0, 7)
    size = model(torch.cat([inputs for inputs, _ in batches])).abs().mean().item()
    result = make_trainer(model, loss_fn).step(*batches[job.replica])
    assert_close(result.metrics, {"size": size, "one": 1.0})
    assert_close(result.loss, oracle.step(*batches)[0])


def predicts(job, _):
    plain, steps = mlp(), [batches_of(0), batches_of(1)[:1]]
    loader = [own[job.replica] for own in steps if len(own) > job.replica]
    found = make_trainer(mlp()).predict(loader, lambda out, y: {"out": out, "rows": len(y)})
    expected = [{"out": plain(x).detach(), "rows": len(x)} for own in steps for x, _ in own]
    assert_close(found, expected)


def uses_several_optimizers(job, _):
    def build(parameters):
        groups = ([{"params": [p for p in parameters if p.dim() == n]}] for n in (2, 1))
        optimizers = [torch.optim.Muon(next(groups), 0.01), torch.optim.AdamW(next(groups), 0.01)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in optimizers]

    plain, pipe = mlp(), make_trainer(mlp(), optimizer=lambda _: None).pipe
    (optimizers, schedulers), ours = build([*plain.parameters()]), build([*pipe.parameters()])
    trainer = hvtrain.Trainer(pipe, ours[0], functional.mse_loss, scheduler=ours[1])
    for step in range(3):
        trainer.step(*batches_of(step)[job.replica])
        inputs, target = map(torch.cat, zip(*batches_of(step), strict=True))
        plain.zero_grad()
        functional.mse_loss(plain(inputs), target).backward()
        for each in (*optimizers, *schedulers):
            each.step()
    assert_close(pipe.state_dict(), plain.state_dict(), tolerance=3e-4)  # Muon works in bfloat16


def contrastive(output, target):
    return functional.cross_entropy(output @ target.T, torch.arange(len(target)))


def takes_the_loss_of_the_whole_batch(job, _):
    for schedule, recompute in (("1f1b", False), ("zbv", True)):
        oracle, sizes = Oracle(model := mlp(), contrastive), []

        def loss_fn(output, target, sizes=sizes):
            sizes.append(len(output))
            return contrastive(output, target)

        pipeline = {"schedule": schedule, "recompute": recompute}
        trainer = make_trainer(model, loss_fn, pipeline, whole_batch_loss=True)
        for step in range(2):
            result = trainer.step(*batches_of(step)[job.replica])
            assert_close((result.loss, result.grad_norm), oracle.step(*batches_of(step)))
            oracle.assert_same_gradients(trainer.pipe)
        assert sizes in ([], [8 + job.replica] * 2)
    break_forward(model[1][0])
    assert_fault(fault_of(trainer.step, *vector_batch(0)), "nonfinite-forward", module="1.0")


def passes_over_an_empty_batch(job, _):
    oracle = Oracle(model := mlp())
    trainer, first, last = make_trainer(model), batches_of(0), batches_of(1)
    trainer.fit([first[job.replica], vector_batch(0, 0), last[job.replica]], 4)
    for batches in (first, last) * 2:
        oracle.step(*batches)
    oracle.assert_same_weights(trainer.pipe)


class Penalised(nn.Linear):
    def forward(self, x):
        self.penalty = (hidden := super().forward(x)).square().mean()
        return hidden.tanh()


def reads_a_loss_that_a_layer_has_stored(job, _):
    def loss_of(model):
        return lambda out, y: functional.mse_loss(out, y) + sum(layer.penalty for layer in model)

    torch.manual_seed(0)
    oracle = Oracle(model := nn.Sequential(*(Penalised(WIDTH, WIDTH) for _ in range(4))))
    oracle.loss_fn, trainer = loss_of(oracle.model), make_trainer(model, loss_of(model))
    for step in range(2):
        result = trainer.step(*batches_of(step)[job.replica])
        assert_close(result.loss, oracle.step(*batches_of(step))[0])
        oracle.assert_same_gradients(trainer.pipe)


def resumes_after_one_rank_has_called_the_model(job, folder):
    for steps in (1, 2) if job.stages == 1 else ():
        trainer = make_trainer(Applying(mlp()), output_dir=folder / "called", save_every=1)
        if job.rank == 0:
            trainer.pipe(vector_batch(0)[0])
        trainer.fit([vector_batch(job.replica)], steps)
        assert trainer.steps_done == steps


def writes_scalars(job, folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    trainer, results = make_trainer(mlp(), tensorboard=folder / "board"), []
    trainer.fit([vector_batch(job.replica)], 2, results.append)
    job.barrier()
    events = [e for p in folder.glob("board/*") for e in LegacyEventFileLoader(str(p)).Load()]
    last = {v.tag: v.simple_value for e in events if e.step == 2 for v in e.summary.value}
    norm = torch.tensor([last[f"stage {stage}/grad_norm"] for stage in (0, 1)]).norm().item()
    expected = results[1].loss, results[1].grad_norm, 0.02
    assert_close((last["loss"], norm, last["learning_rate"]), expected)
    assert min(last[f"stage {stage}/seconds"] for stage in (0, 1)) > 0


RECIPES = [
    runs_for_epochs,
    stops_from_one_rank,
    averages_named_parts,
    predicts,
    uses_several_optimizers,
    takes_the_loss_of_the_whole_batch,
    passes_over_an_empty_batch,
    reads_a_loss_that_a_layer_has_stored,
    resumes_after_one_rank_has_called_the_model,
    writes_scalars,
]


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
def test_in_one_process(recipe, tmp_path):
    recipe(hvtrain.init(), tmp_path)


@on_pool(Ranks("mpi", 2), Ranks("mpi", 2, stages=2))
@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
def test_on_two_ranks(job, recipe, tmp_path):
    recipe(job, tmp_path)


def test_the_whole_batch_loss_sees_the_dropout_and_statistics_of_the_training_pass():
    def train(whole):
        model = nn.Sequential(nn.Dropout(0.5), *mlp(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.5))
        (trainer := make_trainer(model, whole_batch_loss=whole)).step(*vector_batch(0, 16))
        return trainer.pipe.state_dict()

    assert_close(train(True), train(False))


def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_none(monkeypatch, capfd):
    make_trainer(mlp()).fit([vector_batch(0)] * 2, epochs=2)
    assert capfd.readouterr() == ("", "")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with os.fdopen(theirs, "w") as terminal, os.fdopen(ours, "rb", 0) as screen:
        monkeypatch.setattr(sys, "stderr", terminal)
        make_trainer(mlp()).fit([vector_batch(0)] * 2, epochs=2)
        shown = b""
        while not shown.endswith(b"\n"):
            shown += screen.read(4096)
    last = shown.decode().rstrip().split("\r")[-1]
    assert last.startswith("100%") and " 4/4 " in last and "loss " in last


def replace_a_head(model, _):
    model[3][0] = nn.Linear(WIDTH, WIDTH)


def append_a_layer(model, _):
    model.append(nn.ReLU())


def optimise_a_stranger(_, optimizer):
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replace_a_head, "'3.0.weight' was added or replaced"),
        (append_a_layer, "A layer was added or replaced"),
        (optimise_a_stranger, r"shape \[3\] that is not a parameter"),
    ],
)
def test_what_is_added_after_the_trainer_is_refused(change, message):
    trainer = make_trainer(model := mlp())
    trainer.step(*vector_batch(0))
    change(model, trainer.optimizer)
    with pytest.raises(hvtrain.InputError, match=message):
        trainer.step(*vector_batch(0))


def test_two_losses_are_not_taken_for_a_sum_and_a_count():
    trainer = make_trainer(mlp(), lambda out, y: (functional.mse_loss(out, y), out.abs().mean()))
    with pytest.raises(hvtrain.InputError, match="second loss"):
        trainer.step(*vector_batch(0))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        x = self.first(x)
        return self.second(functional.scaled_dot_product_attention(x, x, x, mask))


@pytest.mark.parametrize(
    ("mask", "sizes"),
    [
        (nn.Transformer.generate_square_subsequent_mask(4), [4]),
        (torch.ones(4, 4).tril().bool(), [4]),
        (torch.arange(16.0).view(4, 4).sin(), [6, 4]),  # known from the batch before
    ],
)
def test_a_square_mask_is_not_cut_with_a_batch_of_its_size(mask, sizes):
    oracle = Oracle(model := Attending())
    trainer = make_trainer(model)
    for size in sizes:
        inputs, target = torch.randn(2, size, 4, WIDTH)
        batch = {"x": inputs, "mask": mask}, target
        assert_close(trainer.step(*batch).loss, oracle.step(batch)[0])


class NeedsClosure(torch.optim.SGD):
    def step(self, closure):
        closure()


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.SparseAdam, NeedsClosure])
def test_an_optimizer_that_cannot_work_is_refused_at_once(kind):
    with pytest.raises(hvtrain.InputError, match=f"cannot use {kind.__name__}"):
        make_trainer(mlp(), optimizer=kind)


def test_torchs_own_sharded_optimizer_is_refused_at_once():
    from torch.distributed.optim import ZeroRedundancyOptimizer as Zero

    hvtrain.init()  # alone, before there is a process group to join
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        with pytest.raises(hvtrain.InputError, match="shard_optimizer=True"):
            make_trainer(mlp(), optimizer=lambda own: Zero(own, torch.optim.Adam))
    finally:
        torch.distributed.destroy_process_group()


def test_two_optimizers_may_not_share_a_parameter():
    with pytest.raises(hvtrain.InputError, match="Two optimizers"):
        make_trainer(mlp(), optimizer=lambda own: [sgd(own), sgd(copy.copy(own))])


def test_a_model_wholly_in_evaluation_mode_gets_one_warning(caplog):
    (partly := mlp())[0].eval()
    with caplog.at_level(logging.WARNING, "hvtrain"):
        for model in (partly, mlp().eval()):
            make_trainer(model).fit([vector_batch(0)], 3)
    assert caplog.text.count("evaluation mode") == 1


class Merging(nn.Linear):
    """Like a LoRA layer, it folds its update into its weight for evaluation."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
        self.merged = not mode
        return super().train(mode)


def test_a_modules_own_train_method_is_obeyed():
    oracle = Oracle(model := nn.Sequential(Merging(WIDTH, WIDTH), *mlp(2)))
    model[1].eval()
    trainer = make_trainer(model)
    for step in range(2):
        assert_close(trainer.step(*vector_batch(step)).loss, oracle.step(vector_batch(step))[0])
        trainer.evaluate([vector_batch(0)], lambda *_: {})
    assert [layer.training for layer in model] == [True, False, True]


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, output, target):
        self.centre.lerp_(target.mean(0), 0.5)
        return functional.mse_loss(output, target - self.centre)


def test_a_loss_that_keeps_state_is_called_for_training_alone():
    def losses(**options):
        trainer = make_trainer(mlp(), Centred(), **options)
        return [trainer.step(*vector_batch(step)).loss for step in range(2)]

    assert losses() == losses(trace="off")
    calls = []
    make_trainer(mlp(), lambda *pair: calls.append(1) or functional.mse_loss(*pair)).step(
        *vector_batch(0)
    )
    assert len(calls) == 4


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_predictions_keep_every_example_and_draw_anew():
    def predicted(function):
        trainer = make_trainer(nn.Sequential(*mlp(), Applying(function)))
        return trainer.predict([vector_batch(0)] * 2, lambda output, _: output)

    assert (
        predicted(lambda x: x.argmax(1).tolist())[0] == mlp()(vector_batch(0)[0]).argmax(1).tolist()
    )
    assert not torch.equal(*predicted(torch.randn_like))
    best = mlp()(vector_batch(0)[0]).argmax(1).tolist()
    assert predicted(lambda x: {"best": x.argmax(1).tolist()})[0] == {"best": best}


@pytest.mark.parametrize("wrap", [lambda model: model, Applying])
def test_recomputation_draws_the_same_python_random_numbers(wrap):
    def weights(recompute):
        random.seed(0)
        model = mlp()
        for block in model:
            block.append(Applying(lambda x: x * random.uniform(0.5, 2)))
        trainer = make_trainer(wrap(model), pipeline={"recompute": recompute}, trace="off")
        trainer.step(*vector_batch(0))
        return trainer.pipe.state_dict()

    assert_close(weights(True), weights(False))
