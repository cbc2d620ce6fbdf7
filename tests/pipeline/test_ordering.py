"""Every wait is needed, and none is needless."""

import ast
import importlib
import inspect
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.comm.mailbox import Mailbox
from hvtrain.comm.progress import Progress
from hvtrain.devices.checker import checking
from hvtrain.devices.choose import make_workers
from hvtrain.devices.streams import Host, StreamRaceError
from hvtrain.devices.worker import Link
from hvtrain.optim.buckets import SCATTERED_ELEMENTS, GradientBuckets
from hvtrain.optim.offload import Downloads
from hvtrain.pipeline.channels.base import Label
from hvtrain.pipeline.channels.device import DeviceChannel
from hvtrain.pipeline.channels.host import HostChannel
from hvtrain.pipeline.partition import profile
from hvtrain.pipeline.schedule import SCHEDULES
from hvtrain.pipeline.schedule.timeline import simulate, unit_cost
from hvtrain.trace.observer import Crossing, Observer
from hvtrain.trace.readout import Readout
from hvtrain.tree import SINGLE_TENSOR
from hvtrain.watching.probes import Probe
from hvtrain.weights.levels import OptLevel
from hvtrain.weights.weight import Weight
from tests.toys import WIDTH, LanguageModel, assert_trains_like_one_device, make_trainer, text_loss

PACKAGE = Path(hvtrain.__file__).parent
ORDERING_CALLS = {"wait_event", "wait_stream", "record_stream", "synchronize"}
# The race checker itself, which test_simulated.py and test_cuda_checker.py test.
INSTRUMENTS = {f"devices/{name}.py" for name in ("simulated", "streams", "checker", "cuda_checker")}
BEYOND_SIMULATION = {
    "devices/cuda.py: tensor.record_stream(stream)",  # tests/gpu
    "comm/backends/horovod.py: rows.record_stream(torch.cuda.current_stream(rows.device))",  # same
    "watching/copies.py: torch.cuda.synchronize(index)",  # tests/gpu
    "amp/optimizers.py: self._optimizer.synchronize()",  # Horovod's; test_apex_ranks.py
}


def training():
    pipeline = {"devices": ["cpu"] * 3, "microbatches": 3}
    assert_trains_like_one_device(LanguageModel(blocks=2, tied=True), text_loss, pipeline, steps=2)


class Loopback:
    """Like MPI, it reads a buffer's memory whenever it likes: here, at once."""

    def __init__(self, knows_streams=False):
        self.knows_streams, self._sent = knows_streams, deque()

    def send(self, buffer):
        self._sent.append(buffer.numpy().copy())

    def receive(self, buffer):
        def wait():
            sent = self._sent.popleft()
            buffer.numpy()[: len(sent)] = sent

        return wait

    def poll(self):
        pass


def messages():
    for wire in (None, Loopback(), Loopback(knows_streams=True)):
        host_wire, ends = Loopback(), []
        for worker in make_workers(["cpu", "cpu"]):
            mailbox = Mailbox(host_wire, 0, 0, Progress(), worker.device.host_buffer)
            mailbox.begin(1, 1, 2, used=True)
            device_channel = wire and DeviceChannel(worker, mailbox, wire, Progress())
            ends.append(device_channel or HostChannel(worker, mailbox))
        (sender, receiver), crossing = ends, Crossing(0, 1, 0, "forward")
        values = torch.rand(2).tolist()  # not those that freed memory may still hold
        with checking():
            with sender.worker.active():
                for value in values:
                    tensors = [torch.full((1,), value)]
                    sender.send(crossing, tensors, Label("x", SINGLE_TENSOR), Observer())
            sender.poll(block=True)
            with receiver.worker.active():
                for value in values:
                    receiver.expect()
                    assert receiver.receive(crossing, Observer())[0][0].item() == value


def buckets():
    (worker,) = make_workers(["cpu"])
    tensor = nn.Parameter(worker.device.place(torch.ones(3)))
    group = SimpleNamespace(ranks=(0, 1), size=2, allreduce=lambda flat, _: lambda: flat.mul_(2))
    weight = Weight(0, "w", "parameter", tensor, 0, worker.device, group)
    gradients = GradientBuckets([weight], {0: worker})
    with checking():
        gradients.begin()
        worker.enter()
        with worker.active():
            tensor.sum().backward()
        gradients.finish()
        worker.leave()
        assert tensor.grad.sum().item() == 6


def scattered_bucket():
    def reduce_scatter(rows, _):
        return lambda: rows[0].mul_(2)

    (worker,) = make_workers(["cpu"])
    tensor = nn.Parameter(worker.device.place(torch.ones(SCATTERED_ELEMENTS)))
    group = SimpleNamespace(ranks=(0, 1), size=2, place=0, reduce_scatter=reduce_scatter)
    group.allreduce = lambda squares, _: lambda: squares.mul_(2)
    weight = Weight(0, "w", "parameter", tensor, 0, worker.device, group)
    gradients = GradientBuckets([weight], {0: worker}, in_runs={0})
    with checking():
        gradients.begin()
        worker.enter()
        with worker.active():
            tensor.sum().backward()
        gradients.finish()
        worker.leave()
        assert gradients.buckets[0].norm().item() == pytest.approx(2 * SCATTERED_ELEMENTS**0.5)


def download():
    (worker,) = make_workers(["cpu"])
    gradient, target = worker.device.place(torch.rand(3)), torch.zeros(3)
    downloads = Downloads([worker])
    downloads.start(worker, [gradient], [target])
    downloads.finish()
    assert torch.equal(target, gradient)


def probe_on_a_users_stream():
    (worker,), readout = make_workers(["cpu"]), Readout()
    with checking():
        with worker.active():
            probe = Probe.on(worker.device, torch.ones(2).sum())
        readings = probe.read(readout)
        readout.fetch()
    assert readings == [2]


def following_a_device():
    (worker,), progress = make_workers(["cpu"]), Progress()
    with checking():
        progress.issued(event := worker.stream.record_event())
        progress.follow_devices(block=True)
        assert event.query()


def timing_a_layer():
    (worker,) = make_workers(["cpu"])
    with pytest.MonkeyPatch.context() as patch, checking(cost=lambda name: float(name == "addmm")):
        patch.setattr(profile, "time", SimpleNamespace(perf_counter=lambda: Host.time))
        arguments = nn.Linear(2, 2), torch.ones(1, 2), worker.device, OptLevel()
        found = profile.profile_model(*arguments, timed=True)
    assert sum(found["seconds"]) == 3  # with an estimate for the backward pass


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


SCENARIOS = (
    *(messages, buckets, probe_on_a_users_stream, following_a_device, timing_a_layer),
    *(scattered_bucket, download, training, serialised_replay),
)


def is_ordering(node, path):
    if isinstance(node, ast.With):  # in buckets, the current stream is what the library waits for
        return path.endswith("buckets.py") and ".active()" in ast.unparse(node.items[0])
    call = node.value if isinstance(node, ast.Expr) else None
    return isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ORDERING_CALLS


def all_ordering_statements():
    paths = {str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py")}
    return [
        pytest.param(path, node.lineno, id=f"{path}: {ast.unparse(node).splitlines()[0]}")
        for path in sorted(paths - INSTRUMENTS)
        for node in ast.walk(ast.parse((PACKAGE / path).read_text()))
        if is_ordering(node, path)
    ]


def ordering_statements():
    return [found for found in all_ordering_statements() if found.id not in BEYOND_SIMULATION]


def remove_statement(monkeypatch, path, line):
    owner = module = importlib.import_module("hvtrain." + path[:-3].replace("/", "."))

    class Remove(ast.NodeTransformer):
        def visit(self, node):
            if getattr(node, "lineno", None) == line and is_ordering(node, path):
                return getattr(node, "body", None) or ast.copy_location(ast.Pass(), node)
            return self.generic_visit(node)

    def around_line(parent):
        return next(node for node in parent.body if node.lineno <= line <= node.end_lineno)

    function = around_line(ast.parse(inspect.getsource(module)))
    if isinstance(function, ast.ClassDef):
        owner, function = getattr(module, function.name), around_line(function)
    mutants = {}
    exec(compile(ast.Module([Remove().visit(function)], []), path, "exec"), vars(module), mutants)
    monkeypatch.setattr(owner, function.name, mutants[function.name])


def test_the_scenarios_pass_with_every_wait_in_place():
    found = {statement.id for statement in all_ordering_statements()}
    assert found > BEYOND_SIMULATION
    assert {"watching/probes.py", "comm/progress.py"} < {name.partition(":")[0] for name in found}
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
    depths *= SCHEDULES[schedule].stages_per_worker
    layers = [
        nn.Sequential(nn.LayerNorm(WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(depth)))
        for depth in depths
    ]
    split = [f"{'layers.' * unmodified}{stage}" for stage in range(1, len(depths))]
    pipeline = {"devices": ["cpu"] * 4, "split": split, "schedule": schedule, "microbatches": 8}
    model = Stack(layers) if unmodified else nn.Sequential(*layers)
    trainer = make_trainer(model, pipeline=pipeline | {"prove": False})  # time the schedule alone
    batch = torch.randn(16, WIDTH), torch.randn(16, WIDTH)
    trainer.step(*batch)
    with checking(cost=lambda operation: float(operation in ("mm", "addmm"))):
        began = Host.time
        trainer.step(*batch)
    modelled = simulate(
        SCHEDULES[schedule].build(4, len(depths), 8),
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
    assert virtual_makespan(schedule, unmodified, depths) == pytest.approx(1)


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
    assert virtual_makespan("1f1b", depths=UNEVEN) > 1.02
