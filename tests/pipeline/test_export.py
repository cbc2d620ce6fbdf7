"""`save_pretrained` leaves a whole model, whatever came before or happens on the way."""

from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch

import hvtrain
from tests.pool import Ranks, on_pool
from tests.toys import assert_close

zoo = pytest.importorskip("tests.zoo")
SHARD_BYTES = {"single": 2**29, "sharded": 6000}


class Killed(BaseException):
    pass


def export(folder, value, layout, monkeypatch):
    model = zoo.llama()
    for parameter in model.parameters():
        torch.nn.init.constant_(parameter, value)
    monkeypatch.setattr("hvtrain.pipeline.export._SHARD_BYTES", SHARD_BYTES[layout])
    hvtrain.Pipeline(model, ["cpu"]).save_pretrained(folder)


def values_in(folder):
    model = zoo.transformers.AutoModelForCausalLM.from_pretrained(folder)
    return set(torch.cat([p.detach().flatten() for p in model.parameters()]).tolist())


@pytest.mark.parametrize("new", SHARD_BYTES)
@pytest.mark.parametrize("old", SHARD_BYTES)
def test_a_kill_at_any_point_leaves_the_old_model_or_the_new(old, new, tmp_path, monkeypatch):
    def dying(change, countdown):
        def change_or_die(*arguments):
            if next(countdown) == 0:
                raise Killed
            return change(*arguments)

        return change_or_die

    for changes in count():
        folder = tmp_path / str(changes)
        export(folder, 1, old, monkeypatch)
        countdown = count(changes, -1)
        with suppress(Killed), monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, dying(getattr(Path, name), countdown))
            export(folder, 2, new, monkeypatch)
            break
        assert values_in(folder) in ({1}, {2})
    assert changes > 0
    assert values_in(folder) == {2}
    export(tmp_path / "fresh", 2, new, monkeypatch)
    assert len(list(folder.iterdir())) == len(list((tmp_path / "fresh").iterdir()))


@on_pool(Ranks("mpi", 2), Ranks("mpi", 2, stages=2))
def test_merged_adapters_are_saved_as_the_merged_model(job, tmp_path):
    from peft import LoraConfig, get_peft_model

    def with_adapters():
        config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(zoo.llama(), config)

    pipe = hvtrain.Pipeline(with_adapters(), ["cpu"])
    pipe.model.merge_and_unload()
    pipe.save_pretrained(tmp_path)
    saved = zoo.transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(saved.state_dict(), with_adapters().merge_and_unload().state_dict())
