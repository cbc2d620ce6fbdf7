"""Faults that stay finite: each is named, and a healthy run has none."""

import json
import random
import time

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hvtrain
from tests.faults import assert_fault, fault_of, unchecked
from tests.launch import launch, on_ranks
from tests.pool import Ranks, on_pool
from tests.toys import WIDTH, assert_identical, make_trainer, mlp, sgd, vector_batch

UNTIMED = {"straggler": "ignore"}  # CI's cores are shared


@pytest.fixture(autouse=True)
def as_users_run():
    with unchecked():
        yield


def adamw(parameters):
    return torch.optim.AdamW(parameters, 3e-4)


def batches(count, replica=0):
    return [vector_batch(1000 * replica + step) for step in range(count)]


def with_trainer(model, loader, loss_fn=functional.mse_loss, optimizer=sgd, **options):
    trainer = make_trainer(model, loss_fn, optimizer=optimizer, **{"on_finding": UNTIMED} | options)
    trainer.fit(loader, epochs=1)
    return trainer.findings


def with_watch(model, loader, loss_fn=functional.mse_loss, optimizer=sgd, **options):
    optimizer = optimizer(list(model.parameters()))
    called = nn.parallel.DistributedDataParallel(model) if hvtrain.init().size > 1 else model
    with hvtrain.watch(called, optimizer, **{"on_finding": UNTIMED} | options) as watched:
        for inputs, target in loader:
            optimizer.zero_grad()
            loss_fn(called(inputs), target).backward()
            optimizer.step()
    return watched.findings


either = pytest.mark.parametrize("train", [with_trainer, with_watch])


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.other_head = mlp(1), *(nn.Linear(WIDTH, WIDTH) for _ in "ab")

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=True))


def hooked(factor):
    (model := mlp())[1][0].weight.register_hook(lambda gradient: gradient * factor)
    return model


class InBfloat16(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, WIDTH), nn.RMSNorm(WIDTH))
        nn.init.normal_(self[0].weight, std=0.01), nn.init.zeros_(self[0].bias)
        self.bfloat16()

    def forward(self, x):
        return super().forward(x.bfloat16()).float()


@either
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("build", "optimizer", "cause", "names"),
    [
        (Checkpointed, sgd, "none", ["body.0.0.weight", "body.0.0.bias"]),
        (lambda: hooked(0), adamw, "zero", ["1.0.weight"]),
        (lambda: hooked(1e-12), adamw, "tiny", ["1.0.weight"]),
        (InBfloat16, adamw, "rounded", ["1.weight"]),
        (mlp, lambda own: sgd(own[1:]), "absent", ["0.0.weight"]),
    ],
)
def test_a_parameter_that_does_not_learn_is_named(train, build, optimizer, cause, names):
    findings = train(build(), batches(100), optimizer=optimizer)
    if cause == "rounded" and train is with_trainer:  # which has master weights
        assert findings == []
        return
    [finding] = findings
    assert_fault(finding, "parameter-stalled", fatal=False, module=names[0])
    assert (finding["evidence"]["cause"], finding["evidence"]["parameters"]) == (cause, names)


class Healthy(nn.Module):
    """All that looks like a stalled parameter, and is not."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)
        self.down, self.up = nn.Linear(WIDTH, 2, False), nn.Linear(2, WIDTH, False)
        self.query, self.key, self.expert, self.odd, self.even = (
            nn.Linear(WIDTH, WIDTH) for _ in range(5)
        )
        self.rare = nn.Embedding(2, WIDTH, padding_idx=0)
        self.step = 0
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        hidden = self.norm(self.first(x)) + self.up(self.down(x))
        scores = self.query(hidden)[:, None] * self.key(hidden[:, None] * torch.eye(WIDTH))
        hidden = hidden * scores.sum(-1).softmax(-1)
        rows = int(self.step % 90 == 89)
        hidden = hidden + self.expert(hidden[:rows]).sum(0) + self.rare(torch.tensor([rows]))
        odd, even = self.odd(hidden), self.even(hidden)
        return odd if self.step % 2 else even


@either
def test_a_healthy_run_has_no_finding_and_keeps_its_bits(train):
    def run(**options):
        model, schedulers = Healthy(), []

        def warmed_up(parameters):
            optimizer = torch.optim.AdamW(parameters)
            rate = lambda step: max(0, step - 80) / 100  # noqa: E731
            schedulers.append(torch.optim.lr_scheduler.LambdaLR(optimizer, rate))
            return optimizer

        def loader():
            for model.step, batch in enumerate(batches(200)):
                yield batch
                schedulers[0].step()

        return train(model, loader(), optimizer=warmed_up, **options), model.state_dict()

    kinds = ["spike", "unrepeatable-result", "parameter-stalled"]
    findings, weights = run()
    assert findings == []
    assert_identical(weights, run(on_finding=dict.fromkeys(kinds, "ignore"))[1])


def with_a_bad_batch(replica=0):
    loader = batches(40, replica)
    loader[29] = loader[29][0], loader[29][1] * 1000
    return loader


@either
def test_a_bad_batch_is_a_spike_that_recurs_and_is_saved(train, tmp_path):
    [finding] = train(model := mlp(), with_a_bad_batch(), output_dir=tmp_path)
    assert_fault(finding, "spike", step=30, ranks=[0], fatal=False)
    assert finding["module"].startswith("3.0.")
    assert "It recurs" in finding["message"]
    [path] = tmp_path.glob("faults/*.json")
    assert json.loads(path.read_text()) == finding
    saved = torch.load(next(tmp_path.glob("faults/*.pt")), weights_only=True)["tensors"]
    assert max(tensor.abs().max() for tensor in saved.values()) > 1000
    silenced = dict.fromkeys(["spike", "unrepeatable-result"], "ignore")
    plain = mlp()
    assert train(plain, with_a_bad_batch(), on_finding=silenced) == []
    assert_identical(model.state_dict(), plain.state_dict())


def test_a_much_larger_spike_in_the_same_place_is_reported_too():
    loader = batches(260)
    for step, size in ((30, 300), (140, 300), (250, 1e4)):
        loader[step - 1] = loader[29][0], batches(1)[0][1] * size
    assert [
        finding["step"] for finding in with_trainer(mlp(1), loader, pipeline={"devices": ["cpu"]})
    ] == [30, 250]


@either
def test_a_kind_can_be_made_fatal(train):
    report = fault_of(lambda: train(mlp(), with_a_bad_batch(), on_finding={"spike": "raise"}))
    assert_fault(report, "spike", step=30, fatal=True)
    with pytest.raises(hvtrain.InputError, match="Did you mean 'spike'"):
        train(mlp(), [], on_finding={"spikes": "raise"})


def once(armed, change):
    """A tensor hook, as of a card that errs one time."""
    return lambda tensor: change(tensor) if armed and armed.pop() else None


def arming(loader, step, armed, wanted=True):
    for number, batch in enumerate(loader, start=1):
        armed += [True] * (number == step and wanted)
        yield batch


def test_the_trainer_applies_the_sound_result_of_a_step_that_does_not_repeat():
    armed, model = [], mlp()
    model[1][0].weight.register_hook(once(armed, lambda gradient: gradient * 1e5))
    [finding] = with_trainer(model, arming(batches(40), 30, armed))
    assert_fault(finding, "unrepeatable-result", step=30, stage=0, module="1.0.weight")
    assert "cpu:0 on " in finding["evidence"]["device"]
    with_trainer(plain := mlp(), batches(40))
    assert_identical(model.state_dict(), plain.state_dict())


def is_found(seed, size):
    """A fault of one element of a weight's gradient, `size` times as large as any other."""

    def corrupt(gradient):
        gradient = gradient.clone()
        gradient.view(-1)[0] = size * gradient.abs().max()
        return gradient

    armed, model = [], mlp(seed=seed)
    model[seed % 4][0].weight.register_hook(once(armed, corrupt))
    findings = with_trainer(model, arming(batches(30), 30, armed))
    return [(f["kind"], f["module"]) for f in findings] == [
        ("unrepeatable-result", f"{seed % 4}.0.weight")
    ]


@pytest.mark.parametrize("seed", range(4))
def test_the_smallest_fault_that_is_found_is_as_the_manual_says(seed):
    assert is_found(seed, size=512) and not is_found(seed, size=128)


def leaking(kept, rank=0):
    def loss_fn(output, target):
        if hvtrain.init().rank == rank:
            kept.append(torch.ones(2**23 + 2**16))  # too large for the allocator to hold in reserve
        return functional.mse_loss(output, target)

    return loss_fn


def test_a_leak_is_named_and_then_blamed_for_running_out_of_memory():
    # In a new process: a leak would first fill the memory that earlier tests have freed.
    launch("alone", 1, *on_ranks(leak_until_memory_is_full))


def leak_until_memory_is_full():
    kept, model = [], mlp()
    trainer = make_trainer(model, leaking(kept), {"microbatches": 1})
    trainer.fit(batches(48), 48)
    [finding] = trainer.findings
    assert_fault(finding, "memory-growth", ranks=[0])
    assert 30 * 2**20 < finding["evidence"]["bytes_a_step"]["0"] < 35 * 2**20

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    model[0].register_forward_hook(full), model[0][0].register_forward_hook(full)
    report = fault_of(trainer.fit, batches(9), 57)
    assert_fault(report, "out-of-memory")
    assert "a leak" in report["message"]
    assert "micro-batches" not in report["advice"]


def test_a_cache_that_fills_is_no_leak():
    def loss_fn(output, target):
        if len(cache) < 60:
            cache.append(torch.ones(2**19))
        return functional.mse_loss(output, target)

    cache = []
    assert with_trainer(mlp(), batches(80), loss_fn, pipeline={"microbatches": 1}) == []


def test_an_overflow_after_huge_updates_is_blamed_on_the_rate():
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)), nn.Softmax(-1))
    options = {"opt_level": "O2", "loss_scale": 1, "optimizer": lambda p: torch.optim.Adam(p, 30)}
    report = fault_of(make_trainer(model, **options).fit, batches(9), 9)
    assert "float16 overflow after huge updates" in report["message"]
    assert "learning rate of 30" in report["message"]
    assert report["advice"].startswith("Training has diverged. Lower the learning rate")


def test_a_setting_that_is_on_is_never_advised():
    def advice(**pipeline):
        def full(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        (model := mlp())[0][0].register_forward_hook(full)
        return fault_of(make_trainer(model, pipeline=pipeline).fit, batches(9), 9)["advice"]

    assert "recompute=True" in advice()
    assert "recompute" not in advice(recompute=True)


class Averaging(nn.Module):
    def __init__(self, follows):
        super().__init__()
        self.follows = follows
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        if self.training and self.follows:
            self.centre.lerp_(x.detach().mean(0), 0.1)
        return x - self.centre


def seeded_cases():
    """Two hundred seeds, shared among the layouts."""
    layouts = [
        (Ranks("torchrun", 2), range(9)),
        (Ranks("mpi", 3), range(9, 100)),
        (Ranks("mpi", 4, stages=2), range(100, 200)),
    ]
    for ranks, seeds in layouts:
        for seed in seeds:
            marks = [pytest.mark.exhaustive] if seed >= 9 else []
            yield pytest.param(ranks, seed, id=f"{ranks}-{seed}", marks=marks)


@pytest.mark.parametrize(("job", "seed"), list(seeded_cases()))
def test_the_first_finding_places_a_seeded_fault(job, seed):
    draw = random.Random(seed)
    kinds = [
        "card",
        "parameter",
        "activation",
        "batch",
        "stalled",
        "same",
        "buffer",
        "slow",
        "leak",
    ]
    kind, step = [*kinds, "card", "parameter"][seed % 11], draw.randint(22, 40)
    replica, layer, size = draw.randrange(job.replicas), draw.randrange(4), 10 ** draw.uniform(3, 7)
    stage, name = layer // 2, f"{layer}.0.{draw.choice(['weight', 'bias'])}"
    rank = replica * job.stages + stage % job.stages
    model, loader, armed, kept = mlp(seed=seed), batches(step + 2, job.replica), [], []
    expected = {"kind": "unrepeatable-result", "ranks": [rank], "stage": stage, "step": step}
    loss_fn, here = functional.mse_loss, job.rank == rank

    def corrupt(tensor):
        (tensor := tensor.clone()).view(-1)[0] = size * tensor.abs().max()
        return tensor

    if kind == "card":
        glitch = once(armed, corrupt)
        model[layer][0].register_forward_hook(
            lambda _, __, out: (out.requires_grad and out.register_hook(glitch) and None) or None
        )
    elif kind == "parameter":
        model.get_parameter(name).register_hook(once(armed, corrupt))
        expected["module"] = name
    elif kind == "activation":
        model[2 * stage + 1][1].register_forward_hook(lambda _, __, out: once(armed, corrupt)(out))
        model = nn.Sequential(*model[:2], Skip(model[2]), Skip(model[3]))
    elif kind == "batch":
        if job.replica == replica:
            loader[step - 1] = loader[step - 1][0], loader[step - 1][1] * size
        expected = {"kind": "spike", "step": step, "replica": replica}
    elif kind == "stalled":
        name, factor, loader = (
            f"{layer}.0.weight",
            draw.choice([0, 1e-13]),
            batches(step + 85, job.replica),
        )
        model.get_parameter(name).register_hook(lambda g: g * factor if armed else None)
        ranks = list(range(stage % job.stages, job.size, job.stages))
        expected, here = {"kind": "parameter-stalled", "ranks": ranks, "module": name}, True
    elif kind == "same":
        other, loader = (replica + 1) % job.replicas, batches(step + 20, job.replica)
        if job.replica == other:
            loader[step:] = batches(step + 20, replica)[step:]
        ranks = sorted([replica * job.stages, other * job.stages])
        expected = {"kind": "duplicate-data", "ranks": ranks}
    elif kind == "buffer":
        model[layer].append(Averaging(follows=job.replica == replica))
        ranks = (
            [rank] if job.replicas > 2 else list(range(stage % job.stages, job.size, job.stages))
        )
        expected = {"kind": "buffer-divergence", "ranks": ranks, "module": f"{layer}.2.centre"}
    elif kind == "slow":
        every, in_loader = draw.choice([1, 5]), draw.random() < 0.5
        turns = iter(range(10**6))

        def dawdle(*_):
            time.sleep(0.05 * every if here and next(turns) % every == 0 else 0)

        loader = (batch for batch in batches(52, job.replica) if not (in_loader and dawdle()))
        in_loader or model[layer][0].register_forward_hook(dawdle)
        expected = {"kind": "straggler", "ranks": [rank], "phase": "loading"}
        expected |= {} if in_loader else {"phase": "forward", "stage": stage}
    else:
        words = draw.randint(2**19, 2**20)
        loader = batches(45 + 2**28 // (8 * words), job.replica)
        model[layer][0].register_forward_hook(lambda *_: kept.append(here and torch.ones(words)))
        expected = {"kind": "memory-growth", "ranks": [rank]}
    pipeline = {"split": ["2"], "microbatches": 1 if kind == "slow" else 2}
    options = {"on_finding": {} if kind == "slow" else UNTIMED, "pipeline": pipeline}
    findings = with_trainer(model, arming(loader, step, armed, here), loss_fn, **options)
    first = findings[0] | findings[0]["evidence"] if findings else {}
    found = {key: first.get(key) for key in expected}
    assert found == expected, (kind, expected, [finding["message"] for finding in findings])


class Skip(nn.Sequential):
    """So that a large activation is not flattened by the next tanh."""

    def forward(self, x):
        return x + super().forward(x)


def flipping_a_bit_of(weight):
    def flip(_):
        weight.data.view(torch.int32)[2] ^= 1 << 23

    return flip


on_two_replicas = on_pool(Ranks("torchrun", 2))


@on_two_replicas
def test_watch_names_the_rank_whose_gradient_does_not_repeat(job):
    armed, model = [], mlp()
    model[1][0].weight.register_hook(once(armed, lambda gradient: gradient * 1e5))
    [finding] = with_watch(model, arming(batches(35, job.rank), 30, armed, job.rank == 1))[:1]
    assert_fault(finding, "unrepeatable-result", step=30, ranks=[1], module="1.0.weight")


@on_two_replicas
@either
def test_a_nan_that_does_not_repeat_is_laid_on_its_rank(job, train):
    armed, model = [], mlp()
    model[1][0].weight.register_hook(once(armed, lambda gradient: gradient * torch.nan))
    report = fault_of(train, model, arming(batches(5, job.rank), 3, armed, job.rank == 1))
    assert_fault(report, "unrepeatable-result", step=3, ranks=[1], module="1.0", fatal=True)


@on_two_replicas
@either
def test_a_flipped_bit_in_a_weight_is_laid_on_its_rank(job, train):
    armed, model = [], mlp()
    model[0][0].weight.register_hook(once(armed, flipping_a_bit_of(model[3][0].bias)))
    report = fault_of(train, model, arming(batches(5, job.rank), 3, armed, job.rank == 1))
    assert_fault(report, "replica-divergence", step=3, ranks=[1], module="3.0.bias")
    assert "does not repeat" in report["message"]


@on_two_replicas
def test_buffers_are_compared_before_an_evaluation(job):
    trainer = make_trainer(nn.Sequential(*mlp(), Averaging(follows=True)))
    trainer.step(*vector_batch(job.rank))
    trainer.evaluate([], lambda *_: {})
    assert_fault(*trainer.findings, "buffer-divergence", step=1, module="4.centre")


@on_two_replicas
def test_watch_names_replicas_that_read_the_same_data(job):
    [finding] = with_watch(mlp(), batches(5) * 4)
    assert_fault(finding, "duplicate-data", phase="input", ranks=list(range(job.size)))


@on_two_replicas
@pytest.mark.parametrize(("train", "expected"), [(with_watch, [True]), (with_trainer, [])])
def test_replicas_draw_the_same_dropout_masks_only_in_the_users_own_loop(job, train, expected):
    findings = train(nn.Sequential(*mlp(), nn.Dropout()), batches(20, job.rank))
    assert ["same dropout masks" in finding["message"] for finding in findings] == expected
