"""Saving costs little, and whatever is loaded has been checked."""

import logging
import os
import resource
import threading
import time
import weakref
from contextlib import suppress
from logging.handlers import BufferingHandler

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import hvtrain
from benchmarks.checkpoints import checkpoint_measures
from hvtrain import InputError
from hvtrain.checkpoint.tensors import Deferred, Snapshot, file_pieces, values_of
from hvtrain.manifest import read_manifest
from tests.cli.in_process import hvtrain_command
from tests.launch import launch, on_ranks
from tests.pool import Ranks, on_pool
from tests.toys import assert_identical, make_trainer, mlp, vector_batch

BATCHES = [vector_batch(0)]


def checkpoint(folder, step):
    return folder / f"checkpoints/step-{step:08d}"


def weights_in(folder):
    pipe = hvtrain.Pipeline(mlp(seed=1))
    pipe.load_state_dict(folder / "model")
    return pipe.state_dict()


def test_any_tensor_is_written_as_safetensors_would(tmp_path):
    kinds = torch.bool, torch.bfloat16, torch.int64, torch.float8_e4m3fn, torch.float64
    tensors = {str(kind): torch.rand(3).to(kind) for kind in kinds}
    tensors |= {"turned": torch.rand(3, 5).T, "empty": torch.ones(0, 2), "one": torch.tensor(2)}
    for source in (tensors, Snapshot().take({"file": tensors})["file"]):
        (tmp_path / "file").write_bytes(b"".join(file_pieces(source, values_of(source))))
        torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)


def test_a_snapshot_is_whole_on_return_although_threads_copy_it(monkeypatch):
    copy = np.copyto
    monkeypatch.setattr(np, "copyto", lambda *pair: time.sleep(0.02) or copy(*pair))
    tensors = {f"plain {n}": torch.rand(300, 300, requires_grad=True) for n in range(12)}
    tensors |= {"turned": torch.rand(300, 400).T, "half": torch.rand(2**18).bfloat16()}
    expected = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    copies = Snapshot().take({"file": tensors})["file"]
    for tensor in tensors.values():
        tensor.detach().zero_()
    torch.testing.assert_close(copies, expected, rtol=0, atol=0)


@pytest.mark.parametrize("failing", [0, 19])
def test_a_copy_that_fails_in_a_thread_fails_the_snapshot(failing, monkeypatch):
    def copy(room, value):
        if value[0] == failing:
            raise MemoryError

    monkeypatch.setattr(np, "copyto", copy)
    tensors = {f"{n:02}": torch.full([2**18], n, dtype=torch.uint8) for n in range(20)}
    with pytest.raises(MemoryError):
        Snapshot().take({"file": tensors})


def test_slow_copies_do_not_pile_up_deferred_tensors(monkeypatch):
    alive, counts = weakref.WeakValueDictionary(), []

    def make():
        alive[len(counts)] = array = np.zeros(2**18, np.uint8)
        counts.append(len(alive))
        return torch.from_numpy(array)

    monkeypatch.setattr(np, "copyto", lambda *_: time.sleep(0.02))
    deferred = Deferred(torch.Size([2**18]), torch.uint8, make)
    Snapshot().take({"file": {str(n): deferred for n in range(60)}})
    assert max(counts) <= 15


def test_training_goes_on_while_a_slow_disk_takes_the_snapshot(tmp_path, monkeypatch):
    trainer, states = make_trainer(mlp(), output_dir=tmp_path, save_every=3), {}
    disk_is_ready, fsync = threading.Event(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: disk_is_ready.wait(60) and fsync(file))

    def on_step(result):
        states[result.step] = trainer.pipe.state_dict()
        if result.step == 6:
            assert not checkpoint(tmp_path, 3).exists()
            disk_is_ready.set()

    trainer.fit(BATCHES, 7, on_step)
    for step in (3, 6, 7):
        assert_identical(weights_in(checkpoint(tmp_path, step)), states[step])


@on_pool(Ranks("mpi", 2))
def test_a_save_is_completed_while_every_training_thread_is_held_up(job, tmp_path):
    def on_step(result):
        deadline = time.monotonic() + 60
        while result.step == 3 and not checkpoint(tmp_path, 2).exists():
            assert time.monotonic() < deadline, "the save waits for a collective"
            time.sleep(0.01)

    trainer = make_trainer(mlp(), output_dir=tmp_path, save_every=2)
    trainer.fit([vector_batch(job.rank)], 3, on_step)
    trainer.load(checkpoint(tmp_path, 2))
    assert trainer.steps_done == 2
    assert "rank-1.json" in read_manifest(checkpoint(tmp_path, 2))["files"]


@on_pool(Ranks("mpi", 2))
def test_a_write_that_fails_on_one_rank_fails_on_all_and_leaves_nothing(job, tmp_path):
    log = BufferingHandler(capacity=100)  # the limit on files would also cut the output short
    logging.getLogger("hvtrain").addHandler(log)
    trainer = make_trainer(mlp(), output_dir=tmp_path, save_every=2, shard_optimizer=True)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_files(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]) if job.rank == rank else usual)

    for rank in (0, 1):
        limit_files(rank)
        with pytest.raises(OSError, match="too large"):
            trainer.fit(BATCHES, trainer.steps_done + 3)
        limit_files(None)
    job.barrier()
    assert not any(tmp_path.glob("checkpoints/*"))
    trainer.fit(BATCHES, 9)
    assert sorted(path.name[-1] for path in tmp_path.glob("checkpoints/*")) == ["8", "9"]
    warnings = sum("could not save" in record.getMessage() for record in log.buffer)
    assert sum(job.gather(warnings)) >= 2


def test_frozen_weights_are_written_again_only_when_they_change(tmp_path):
    def run(steps):
        (model := mlp())[0].requires_grad_(False)
        trainer = make_trainer(model, output_dir=tmp_path, save_every=1, keep_checkpoints=4)
        trainer.fit(BATCHES, steps, lambda r: r.step == 4 and model[0][0].bias.data.add_(1))
        return trainer.pipe.state_dict()

    run(2)
    weights = run(5)
    files = [checkpoint(tmp_path, step) / "model/frozen-0.safetensors" for step in range(2, 6)]
    assert [file.samefile(files[0]) for file in files] == [True, True, False, False]
    assert files[2].samefile(files[3])
    assert "0.0.weight" not in load_file(files[3].with_name("stage-0.safetensors"))
    assert_identical(weights_in(checkpoint(tmp_path, 5)), weights)


def test_every_way_of_loading_follows_the_manifest(tmp_path, caplog):
    (trainer := make_trainer(mlp(), output_dir=tmp_path, save_every=2)).fit(BATCHES, 4)
    weights, file = trainer.pipe.state_dict(), checkpoint(tmp_path, 4) / "model/stage-0.safetensors"
    save_file({name: value * 0 for name, value in weights.items()}, file.with_stem("zeros"))
    assert_identical(weights_in(checkpoint(tmp_path, 4)), weights)
    assert "Left out model/zeros.safetensors" in caplog.text
    evaluator = make_trainer(mlp(seed=1), optimizer=lambda _: None)
    evaluator.load(tmp_path)
    assert evaluator.steps_done == 4
    assert_identical(evaluator.pipe.state_dict(), weights)

    file.write_bytes(file.read_bytes()[:-1] + b"?")
    for source in (file, file.parent):
        with pytest.raises(InputError, match="fails its checksum"):
            evaluator.pipe.load_state_dict(source)
    (checkpoint(tmp_path, 4) / "manifest.json").unlink()
    for load in (lambda: evaluator.load(tmp_path), lambda: weights_in(checkpoint(tmp_path, 4))):
        with pytest.raises(InputError, match=r"manifest\.json is missing"):
            load()


def test_the_report_leads_with_the_newest_run(tmp_path):
    def headline_after(*batches):
        trainer = make_trainer(mlp(), output_dir=tmp_path)
        with suppress(hvtrain.TrainingFault):
            trainer.fit(batches, len(batches))
        return hvtrain_command("report", tmp_path).out

    inputs, target = BATCHES[0]
    assert "bad-input: step 2" in headline_after(BATCHES[0], (inputs * torch.nan, target))[:30]
    assert "rank-error: step 1" in headline_after((inputs[:, :3], target))[:30]
    assert headline_after(BATCHES[0]).startswith("The newest run has reported no fault")


def measure_memory():
    for measure in checkpoint_measures("cpu")[1:]:
        assert max(measure.ratios) <= measure.target, measure


@pytest.mark.exhaustive
def test_saving_and_loading_hold_little_of_the_state_at_once():
    launch("alone", 1, *on_ranks(measure_memory), env={"HVTRAIN_CHECK_STREAMS": "0"})
