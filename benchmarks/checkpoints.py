"""What saving and loading 400 MB of state cost, against torch.save."""

import ctypes
import gc
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import nn

import hvtrain
from benchmarks.measures import Measure
from benchmarks.workload import loss_fn, own_device

LAYERS, WIDTH, ROUNDS = 32, 1024, 5


def checkpoint_measures(device: str) -> list[Measure]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        folder, place = Path(name), own_device(device)
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
        pipe = hvtrain.Pipeline(model, [place])
        optimizer = torch.optim.AdamW(pipe.parameters())
        trainer = hvtrain.Trainer(pipe, optimizer, loss_fn, output_dir=folder / "run", save_every=2)
        batch = tuple(torch.randn(2, 4, WIDTH, device=place))
        pauses = _pauses(trainer, batch, folder)
        size = 3 * sum(parameter.nbytes for parameter in model.parameters())
        peaks = {
            work: [_extra_bytes(partial(method, folder / "saved")) / size for _ in range(ROUNDS)]
            for work, method in (("a synchronous save", trainer.save), ("a load", trainer.load))
        }
    return [
        Measure("Training held up by a save", "torch.save", pauses, 1 / 3),
        *(Measure(f"Extra memory of {work}", "the state", peaks[work], 0.25) for work in peaks),
    ]


def _pauses(trainer: hvtrain.Trainer, batch: tuple[torch.Tensor, ...], folder: Path) -> list[float]:
    """From the end of `on_step` to the next batch, over the time of a torch.save with no fsync."""
    ratios: list[float] = []
    ended, peer = 0.0, 0.0

    def on_step(result: hvtrain.StepResult) -> None:
        nonlocal ended, peer
        if result.step % 2 == 0:
            while any(folder.glob("run/checkpoints/*.partial")):  # saves are minutes apart
                time.sleep(0.05)
            peer = _torch_save(trainer, folder / "peer.pt")
        ended = time.perf_counter()

    def batches() -> Iterator[tuple[torch.Tensor, ...]]:
        while True:
            if trainer.steps_done and trainer.steps_done % 2 == 0:
                ratios.append((time.perf_counter() - ended) / peer)
            yield batch

    trainer.fit(batches(), 2 * ROUNDS + 1, on_step, progress=False)
    return ratios


def _torch_save(trainer: hvtrain.Trainer, path: Path) -> float:
    state = {"model": trainer.pipe.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
    began = time.perf_counter()
    torch.save(state, path)
    seconds = time.perf_counter() - began
    os.sync()  # so that its pages are not written out during the other's turn
    path.unlink()
    return seconds


def _extra_bytes(work: Callable[[], object]) -> int:
    """The rise in this process's peak of resident memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    work()
    return _resident("VmHWM") - before


def _resident(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition(f"{key}:")[2].split()[0])
