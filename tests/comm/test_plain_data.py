"""What crosses between ranks arrives as it was sent, and can name no code to run."""

import ast
import enum
import io
import os
import sys
import tempfile
import threading
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils.rnn import pack_sequence

import hvtrain
from hvtrain.pipeline.channels.plain import Reader, Writer, dump, load
from hvtrain.tree import flatten, unflatten
from tests.launch import ROOT
from tests.pool import Ranks, on_pool
from tests.proof.models import assert_trains_as_plain, random, trainer_of

CALLS = []


class Colour(enum.Enum):
    RED = object()


class Rights(enum.IntFlag):
    READ = 1
    WRITE = 2


class Pair(namedtuple("Pair", "first second")):
    def __init__(self, *_):
        CALLS.append("Pair")
        self.note = "made"


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object

    def __post_init__(self):
        CALLS.append("Frozen")


class Options:
    def __init__(self, **options):
        CALLS.append("Options")
        vars(self).update(options)

    def __eq__(self, other):
        return vars(self) == vars(other)

    def __setstate__(self, state):
        CALLS.append("__setstate__")

    trap = property(fset=lambda *_: CALLS.append("trap"))


class Table(dict):
    pass


class Name(str):
    pass


class Finalised:
    def __del__(self):
        CALLS.append("__del__")


def sent(value):
    tensors, structure = flatten(value)
    writer = Writer()
    plain = writer.write_structure(structure)
    plain, blobs = load(memoryview(dump(plain, b"".join(writer.blobs)) + bytes(7)))
    return unflatten(tensors, Reader(blobs).read_structure(plain))


VALUES = [
    *(None, True, 2**70, -0.0, float("inf"), float("nan"), 1j, "é\ud800", b"\0\xff", ...),
    *(bytearray(b"a"), range(1, 9, 2), slice(None, 2), {1}, frozenset({(1, 2)}), Name("a")),
    *((1, [2, ()]), {(1, 2): {None: b""}}, OrderedDict(b=1, a=2), defaultdict(list, a=[1])),
    *(Counter("aab"), deque([1], maxlen=3), UserDict(a=1), Table(a=1), Pair(1, 2), Frozen([1])),
    *(Colour.RED, Rights.READ, Rights.READ | Rights.WRITE, Rights(0), SimpleNamespace(a=(1,))),
    *(Path("a/b"), Decimal("1.10"), Fraction(1, 3), UUID(int=5), date(2020, 1, 2), timedelta(1, 2)),
    *(datetime(2020, 1, 2, 3, tzinfo=UTC), torch.Size([2]), torch.bfloat16, torch.channels_last),
    *(torch.strided, torch.device("cpu"), torch.device("cuda", 1), np.dtype(">i2"), np.bool_(1)),
    *(np.float64(1), np.float16(2), np.str_("a"), np.str_(""), np.datetime64("2020-01-02")),
    *(np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), np.array(3), np.array(["a", "bc"])),
    *(np.array([[1], None], object), np.ones(2, [("a", "f4"), ("b", "i1", (2,))])),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_keeps_its_type_in_a_container_and_in_an_object(value):
    for arrived in (sent([value])[0], sent(Options(value=value)).value):
        assert type(arrived) is type(value)
        assert repr(arrived) == repr(value)


def test_an_array_can_be_edited_on_arrival():
    assert sent(np.zeros(2)).flags.writeable


def test_torchs_own_containers_cross():
    best = sent(torch.ones(2, 2).max(0))
    packed = sent(pack_sequence([torch.ones(2), torch.ones(1)]))
    assert best.indices.tolist() == [0, 0]
    assert packed.batch_sizes.tolist() == [2, 1]


def test_transformers_outputs_caches_and_configurations_cross():
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_outputs import BaseModelOutputWithPast

    cache, keys = transformers.DynamicCache(), random(1, 2, 3, 4)
    cache.update(keys, keys, 0)
    config = transformers.GPT2Config(n_layer=3)
    encoding = transformers.BatchEncoding({"input_ids": keys})
    output, arrived_config, arrived_encoding = sent(
        (BaseModelOutputWithPast(keys, cache), config, encoding)
    )
    assert output.last_hidden_state is keys
    assert output.past_key_values.update(keys, keys, 0)[0].equal(torch.cat([keys, keys], 2))
    assert output.past_key_values.update(keys, keys, 1)[0].equal(keys)
    assert arrived_config.to_dict() == config.to_dict()
    assert arrived_encoding.input_ids is keys


def test_an_object_that_is_held_twice_or_by_itself_stays_one_object():
    options = Options()
    options.own = [options]
    first, second = sent([options, options])
    assert first is second is first.own[0]


def test_no_code_of_a_class_runs_on_arrival():
    value = [Pair(1, 2), Frozen(1), Options(trap=1)]
    CALLS.clear()
    arrived = sent(value)
    assert CALLS == []
    assert arrived == value
    assert arrived[0].note == "made"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (torch.relu, "The callable relu cannot pass"),
        (nn.ReLU(), "The callable ReLU cannot pass"),
        (Options, "The class Options cannot pass"),
        (defaultdict(Options), "The class Options cannot pass"),
        (io.StringIO(), "class StringIO cannot pass"),
        (threading.Event(), "class Event cannot pass"),
        (torch.Generator(), "class Generator cannot pass"),
        (type("Hidden", (), {})(), "Define it at the top level"),
        (Options(inner=Options(x=torch.ones(1, requires_grad=True))), "needs a gradient"),
    ],
)
def test_what_is_not_data_is_refused_by_its_sender(value, message):
    with pytest.raises(hvtrain.InputError, match=message):
        sent([value])


@pytest.mark.parametrize(
    "name",
    [
        "builtins:print",
        "builtins:type",
        "functools:partial",
        f"{os.__name__}:_Environ",
        f"{tempfile.__name__}:TemporaryDirectory",
        "torch.nn:Linear",
        f"{__name__}:Finalised",
    ],
)
def test_a_message_that_names_code_is_refused_by_its_receiver(name):
    CALLS.clear()
    for plain in (
        ["object", [name, None, None]],
        ["class", name],
        ["Branch", [name, None, [], []]],
    ):
        with pytest.raises(hvtrain.InputError):
            Reader(b"").read(plain)
    assert CALLS == []


def test_a_message_imports_nothing(tmp_path, monkeypatch):
    (tmp_path / "not_imported.py").write_text("class Thing: pass")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys.modules[__name__], "__getattr__", CALLS.append, raising=False)
    CALLS.clear()
    for module in ("not_imported", __name__):
        with pytest.raises(hvtrain.InputError, match=f"Import '{module}' on every rank"):
            Reader(b"").read(["object", [f"{module}:Thing", None, None]])
    assert "not_imported" not in sys.modules
    assert "Thing" not in CALLS


class Sender(nn.Linear):
    def __init__(self, extra):
        torch.manual_seed(0)
        super().__init__(8, 8)
        self.extra = [extra]

    def forward(self, x):
        return Pair(super().forward(x), self.extra[0]())


class Receiver(nn.Linear):
    def forward(self, pair):
        hidden, options = pair
        options.hidden = hidden  # which must not travel back with the gradient
        return super().forward(hidden) * float(options.scales[int(options.colour is Colour.RED)])


def some_options():
    return Options(scales=np.array([2.0, 3.0]), colour=Colour.RED)


BATCH = random(4, 8), random(4, 8, seed=1)


@on_pool(Ranks("mpi", 2, stages=2))
def test_objects_cross_between_ranks(job):
    model = nn.Sequential(Sender(some_options), Receiver(8, 8))
    assert assert_trains_as_plain(model, mse_loss, [BATCH]) == []


@on_pool(Ranks("mpi", 2, stages=2))
def test_a_function_between_ranks_is_refused_on_both(job):
    trainer = trainer_of(nn.Sequential(Sender(lambda: torch.relu), Receiver(8, 8)), mse_loss)
    with pytest.raises((hvtrain.InputError, hvtrain.TrainingFault), match="callable relu cannot"):
        trainer.step(*BATCH)


UNPICKLERS = {"pickle", "_pickle", "cloudpickle", "dill", "marshal", "shelve"}
OBJECT_COLLECTIVES = {
    *("broadcast_object", "broadcast_object_fn", "allgather_object", "broadcast_optimizer_state"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
    *("send_object_list", "recv_object_list", "bcast", "isend", "irecv"),
}
# Each of these writes a file, names an error, or talks to its own child process.
IMPORT_PICKLE = {
    "hvtrain/pipeline/whole_model.py",
    "hvtrain/uniter/data/workers.py",
    "hvtrain/uniter/tasks/retrieval.py",
    "hvtrain/uniter/tasks/ve.py",
}


def test_no_source_file_unpickles_or_calls_a_collective_that_does():
    importers, collectives = set(), set()
    for path in [*ROOT.glob("hvtrain/**/*.py"), *ROOT.glob("examples/**/*.py")]:
        names = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.alias):
                names.add(node.name)
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module)
            elif isinstance(node, ast.Attribute):
                names.add(node.attr)
        if names & UNPICKLERS:
            importers.add(str(path.relative_to(ROOT)))
        collectives |= names & OBJECT_COLLECTIVES
    assert importers <= IMPORT_PICKLE
    assert collectives == set()


@on_pool(Ranks("mpi", 2, stages=2), Ranks("gloo", 2, stages=2), Ranks("torchrun", 4, stages=2))
def test_a_run_unpickles_nothing(job, tmp_path):
    def run():
        model = nn.Sequential(Sender(some_options), Receiver(8, 8))
        trainer = trainer_of(model, mse_loss, output_dir=tmp_path, save_every=1)
        trainer.fit([BATCH], steps=trainer.steps_done + 1)
        trainer.evaluate([BATCH])
        trainer.predict([BATCH] * (1 + job.replica), lambda output, _: output)
        trainer.pipe.state_dict()

    def note(_frame, event, function):
        if event == "c_call" and function.__name__ in ("load", "loads"):
            owner = function.__module__ or type(function.__self__).__module__
            if owner == "_pickle":
                unpicklings.append(function)

    unpicklings = []
    sys.setprofile(note)
    try:
        run()
        run()  # it resumes
    finally:
        sys.setprofile(None)
    assert unpicklings == []
