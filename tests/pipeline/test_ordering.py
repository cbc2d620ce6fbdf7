"""Every wait is needed, and none is needless."""

import ast
import importlib
import inspect
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.comm.buckets import GradientBuckets, Weight
from hvtrain.comm.progress import Progress
from hvtrain.devices.checker import checking
from hvtrain.devices.choose import make_workers
from hvtrain.devices.streams import Host, StreamRaceError
from hvtrain.devices.worker import Link
from hvtrain.pipeline.schedules import SCHEDULES, build_schedule
from hvtrain.pipeline.timeline import simulate, unit_cost
from hvtrain.pipeline.wire import Receiver, Sender
from tests.toys import WIDTH, LanguageModel, assert_trains_like_one_device, make_trainer, text_loss

PACKAGE = Path(hvtrain.__file__).parent
RUNTIME = [
    "devices/worker.py",
    "comm/buckets.py",
    *(
        f"pipeline/{p.name}"
        for p in sorted((PACKAGE / "pipeline").glob("*.py"))
        if p.name != "survey.py"
    ),
]
ORDERING_CALLS = {"wait_event", "record_stream", "synchronize"}


def training():
    pipeline = {"devices": ["cpu"] * 3, "microbatches": 3}
    assert_trains_like_one_device(LanguageModel(blocks=2, tied=True), text_loss, pipeline, steps=2)


class Mailbox:
    """Like MPI, it reads a buffer's memory whenever it likes: here, at once."""

    def __init__(self, takes_device_memory):
        self.takes_device_memory, self._messages = takes_device_memory, deque()

    def send(self, buffer, rank, tag):
        self._messages.append(buffer.numpy().copy())
        sent = Future()
        sent.set_result(None)
        return sent

    def receive(self, buffer, rank, tag):
        buffer.numpy()[:] = self._messages.popleft()
        return lambda: None


def messages():
    for takes_device_memory in (False, True):
        mailbox, (here, there) = Mailbox(takes_device_memory), make_workers(["cpu", "cpu"])
        sender = Sender(mailbox, 1, 0, here, Progress())
        receiver = Receiver(mailbox, 0, 0, there, Progress())
        sender.begin(1, 1, 2)
        receiver.begin(1, 1, 2)
        with checking():
            with here.active():
                for value in (1.0, 2.0):
                    sender.send([torch.full((3,), value)], None)
            sender.post(block=True)
            with there.active():
                assert [receiver.receive()[0][0].sum().item() for _ in range(2)] == [3, 6]


def buckets():
    (worker,) = make_workers(["cpu"])
    tensor = nn.Parameter(worker.device.place(torch.ones(3)))
    engine = SimpleNamespace(allreduce=lambda flat, *_: lambda: flat.mul_(2))
    job = SimpleNamespace(_engine=engine, _progress=Progress())
    gradients = GradientBuckets([Weight(0, "w", tensor, 0, worker, (0, 1), False)], job)
    with checking():
        gradients.begin()
        worker.enter()
        with worker.active():
            tensor.sum().backward()
        gradients.start_remaining()
        gradients.finish()
        worker.leave()
        assert tensor.grad.sum().item() == 6


class Workspace(nn.Module):
    """Returns the same memory for every micro-batch."""

    def __init__(self):
        super().__init__()
        self.memory = torch.zeros(2, WIDTH)

    def forward(self, x):
        return self.memory.copy_(x)


def serialised_replay():
    model = nn.Sequential(Workspace(), nn.Linear(WIDTH, WIDTH))
    trainer = make_trainer(model, pipeline={"split": ["1"], "microbatches": 4, "schedule": "gpipe"})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(hvtrain.TrainingFault) as caught:
        patch.delenv("HVTRAIN_CHECK_STREAMS")
        trainer.step(torch.randn(8, WIDTH), torch.randn(8, WIDTH))
    assert caught.value.report["kind"] == "stream-race"


SCENARIOS = (messages, buckets, training, serialised_replay)


def is_ordering(node, path):
    if isinstance(node, ast.With):  # in buckets, the current stream is what the engine waits for
        return path.endswith("buckets.py") and ".active()" in ast.unparse(node.items[0])
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ORDERING_CALLS


def ordering_statements():
    return [
        pytest.param(path, node.lineno, id=f"{path}: {ast.unparse(node).splitlines()[0]}")
        for path in RUNTIME
        for node in ast.walk(ast.parse((PACKAGE / path).read_text()))
        if is_ordering(node, path)
    ]


def remove_statement(monkeypatch, path, line):
    module = importlib.import_module("hvtrain." + path.removesuffix(".py").replace("/", "."))

    class Remove(ast.NodeTransformer):
        def visit(self, node):
            if getattr(node, "lineno", None) == line and is_ordering(node, path):
                return getattr(node, "body", None) or ast.copy_location(ast.Pass(), node)
            return self.generic_visit(node)

    tree = ast.parse(inspect.getsource(module))
    owner = next(node for node in tree.body if node.lineno <= line <= node.end_lineno)
    method = next(node for node in owner.body if node.lineno <= line <= node.end_lineno)
    scope = dict(vars(module))
    exec(compile(ast.Module([Remove().visit(method)], []), path, "exec"), scope)
    monkeypatch.setattr(getattr(module, owner.name), method.name, scope[method.name])


def test_the_scenarios_pass_with_every_wait_in_place():
    assert len(ordering_statements()) >= 13
    for scenario in SCENARIOS:
        scenario()


@pytest.mark.parametrize(("path", "line"), ordering_statements())
def test_removing_any_wait_or_record_stream_is_caught(monkeypatch, path, line):
    remove_statement(monkeypatch, path, line)
    with pytest.raises((StreamRaceError, hvtrain.TrainingFault, AssertionError)) as caught:
        for scenario in SCENARIOS:
            scenario()
    if caught.type is hvtrain.TrainingFault:
        assert caught.value.report["kind"] == "stream-race"


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def virtual_makespan(schedule, unmodified=False, depths=(1, 1, 1, 1)):
    """Against the cost model's. Each matrix product takes one virtual second."""
    depths *= 2 if schedule == "interleaved" else 1
    layers = [
        nn.Sequential(nn.LayerNorm(WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
        for depth in depths
    ]
    split = [f"{'layers.' * unmodified}{stage}" for stage in range(1, len(depths))]
    pipeline = {"devices": ["cpu"] * 4, "split": split, "schedule": schedule, "microbatches": 8}
    model = Stack(layers) if unmodified else nn.Sequential(*layers)
    trainer = make_trainer(model, pipeline=pipeline)
    batch = torch.randn(16, WIDTH), torch.randn(16, WIDTH)
    trainer.step(*batch)
    with checking(cost=lambda operation: float(operation in ("mm", "addmm"))):
        began = Host.time
        trainer.step(*batch)
    modelled = simulate(
        build_schedule(schedule, 4, len(depths), 8),
        lambda action: depths[action.stage] * unit_cost(action),
    )
    return (Host.time - began) / modelled.makespan


UNEVEN = (2, 1, 3, 2)


@pytest.mark.parametrize("depths", [(1, 1, 1, 1), UNEVEN])
@pytest.mark.parametrize(
    ("schedule", "unmodified"),
    [*((name, False) for name in SCHEDULES), ("gpipe", True), ("1f1b", True)],
)
def test_the_issued_events_give_the_cost_models_makespan(schedule, unmodified, depths):
    assert virtual_makespan(schedule, unmodified, depths) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "needless",
    [
        lambda link: vars(link).update(_incoming=link.target.stream),
        lambda link: link.target.stream.wait_event(link.source.stream.record_event()),
        lambda link: link.source.stream.synchronize(),
    ],
    ids=["hidden barrier on the compute stream", "consumer waits at the send", "host waits"],
)
def test_a_needless_wait_shows_in_the_makespan(monkeypatch, needless):
    send = Link.send
    monkeypatch.setattr(Link, "send", lambda link, tensors: needless(link) or send(link, tensors))
    assert virtual_makespan("1f1b") > 1.05
