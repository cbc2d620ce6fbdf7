import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import hvtrain
from hvtrain import InputError, Microbatches
from tests.faults import assert_fault, fault_of
from tests.toys import (
    LanguageModel,
    Oracle,
    assert_close,
    assert_identical,
    make_trainer,
    mlp,
    text_batch,
    text_loss_sum,
    vector_batch,
)


def test_accumulated_batches_make_one_update_even_from_reused_tensors():
    model = mlp()
    oracle, trainer = Oracle(model), make_trainer(model, accumulate=2)
    reused = vector_batch(0)
    waiting = trainer.step(*reused)
    assert (waiting.step, waiting.loss) == (0, None)
    reused[0].zero_()
    result = trainer.step(*vector_batch(1, 3))
    assert_close((result.loss, result.grad_norm), oracle.step(vector_batch(0), vector_batch(1, 3)))
    oracle.assert_same_weights(trainer.pipe)


def test_given_weights_multiply_the_losses():
    model, expected = mlp(), mlp()
    pairs = [vector_batch(0, 2), vector_batch(1, 5)]
    result = make_trainer(model).step(Microbatches(pairs, weights=[1, 3]))
    loss = sum(
        w * functional.mse_loss(expected(x), y) for w, (x, y) in zip([1, 3], pairs, strict=True)
    )
    loss.backward()
    assert result.loss == pytest.approx(loss.item())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in expected.parameters()])


def test_a_batch_with_no_counted_target_changes_nothing():
    trainer = make_trainer(LanguageModel(), text_loss_sum)
    before, (inputs, target) = trainer.pipe.state_dict(), text_batch(0)
    assert trainer.step(inputs, target * 0).skipped
    assert_identical(trainer.pipe.state_dict(), before)


def test_fit_goes_through_epochs_and_flushes_a_short_last_update():
    class Loader(list):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    model, epochs, results = mlp(), [], []
    loader = Loader(vector_batch(seed) for seed in range(3))
    oracle, trainer = Oracle(model), make_trainer(model, accumulate=2)
    trainer.fit(loader, steps=1, on_step=results.append)
    trainer.fit(loader, steps=3, on_step=results.append)
    for batches in (loader[:2], loader[2:], loader[:2]):
        oracle.step(*batches)
    oracle.assert_same_weights(trainer.pipe)
    assert (epochs, [result.step for result in results]) == ([0, 1], [1, 2, 3])


@pytest.mark.parametrize("trained", [True, False])
def test_evaluation_sums_in_eval_mode_before_any_step(trained):
    model = nn.Sequential(*mlp(), nn.Dropout(0.5), nn.BatchNorm1d(8))
    inputs, target = vector_batch(0, 11)
    expected = functional.mse_loss(model.eval()(inputs), target, reduction="sum").item()
    model.train()[-1].eval()
    trainer = make_trainer(model, **{} if trained else {"optimizer": lambda _: None})

    def metrics(output, target):
        return {"loss": functional.mse_loss(output, target, reduction="sum"), "n": len(target)}

    totals = trainer.evaluate(DataLoader(TensorDataset(inputs, target), 4), metrics)
    assert totals == pytest.approx({"loss": expected, "n": 11})
    assert [module.training for module in model[-2:]] == [True, False]


def test_an_exception_names_its_stage_and_keeps_its_cause():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(9, 8))
    with pytest.raises(hvtrain.TrainingFault) as caught:
        make_trainer(model).step(*vector_batch(0))
    assert_fault(caught.value.report, "rank-error", stage=1, microbatch=0, phase="forward")
    assert "cannot be multiplied" in str(caught.value.__cause__)


def test_running_out_of_memory_in_the_loader_is_not_taken_for_the_end_of_its_data():
    def batches():
        yield vector_batch(0)
        raise torch.OutOfMemoryError("full")

    with pytest.raises(hvtrain.TrainingFault, match="loader cannot be tried again") as raised:
        make_trainer(mlp()).fit(batches(), steps=5)
    assert (raised.value.report["kind"], raised.value.report["step"]) == ("out-of-memory", 2)


def test_an_error_in_the_loader_is_reported_and_one_in_on_step_is_the_callers():
    trainer = make_trainer(mlp())
    report = fault_of(trainer.fit, (1 / 0 for _ in "x"), 1)
    assert_fault(report, "rank-error", phase="loading", step=1)
    with pytest.raises(ZeroDivisionError):
        trainer.fit([vector_batch(0)], 1, lambda _: 1 / 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"opt_level": "02"}, "opt_level='02' is not one of"),
        ({"trace": "modules"}, "Did you mean 'module'"),
        ({"grad_norm": -1}, "None for no clipping"),
        ({"accumulate": 0}, "accumulate=0"),
        ({"save_every": 5}, "needs an output_dir"),
        ({"timeout": 0}, "timeout=0"),
        ({"optimizer": lambda _: torch.optim.SGD(mlp().parameters())}, "pipe.parameters"),
    ],
)
def test_bad_arguments_get_a_remedy(options, message):
    with pytest.raises(InputError, match=message):
        make_trainer(mlp(), **options)


@pytest.mark.parametrize(
    ("loss_fn", "loader", "message"),
    [
        (lambda output, _: output, [vector_batch(0)], r"got shape \[2, 8\]"),
        (functional.mse_loss, [], "yielded no batch"),
        (functional.mse_loss, iter([vector_batch(0)]), "generator serves one epoch"),
        (functional.mse_loss, [torch.ones(8)], r"must yield \(inputs, target\)"),
    ],
)
def test_bad_losses_and_loaders_get_a_remedy(loss_fn, loader, message):
    with pytest.raises(InputError, match=message):
        make_trainer(mlp(), loss_fn).fit(loader, steps=2)
