"""A pool's rank. It runs the calls that it is sent, each from a clean state."""

import contextlib
import faulthandler
import gc
import logging
import os
import pickle
import random
import shutil
import signal
import sys
import traceback
from importlib import import_module
from multiprocessing.connection import Client
from pathlib import Path

import numpy as np
import pytest
import torch

import hvtrain
from hvtrain.control.exceptions import note_leak
from hvtrain.control.guard import start_watchdog
from hvtrain.job import current_job, find_launcher
from tests.pool import JOINED_BY_THE_USER, Reply


def join():
    engine, size = find_launcher(os.environ)
    if not JOINED_BY_THE_USER.items() <= os.environ.items():
        # Horovod allows other layouts later only if the first has several stages.
        return hvtrain.init(stages=size)
    if engine == "torch":
        torch.distributed.init_process_group("gloo")
    else:
        import_module("horovod.torch").init()
    return hvtrain.init()


def serve(folder):
    job = join()
    with (folder / f"rank-{job.rank}.log").open("a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2)
    line = Client(str(folder / "socket"))
    line.send((job.rank, os.getpid()))
    with contextlib.suppress(EOFError, OSError):
        while True:
            reply = answer(line.recv_bytes())
            sys.stdout.flush()
            sys.stderr.flush()
            line.send_bytes(reply)
    # pytest has gone without clearing up.
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)  # Horovod's exit hook might wait for a peer


def answer(message):
    try:
        call, settings = pickle.loads(message)
        function = getattr(import_module(call.module), call.name)
        with clean_state(), pytest.MonkeyPatch.context() as monkeypatch:
            os.environ.update(settings)
            job = hvtrain.init(stages=call.stages, tensor_parallel=call.tensor_parallel)
            made = {"job": job, "monkeypatch": monkeypatch}
            fixtures = {name: made[name] for name in call.fixtures}
            result = function(*call.arguments, **call.keywords, **fixtures)
        watchdog = start_watchdog(current_job().mesh)
        is_spent = watchdog.verdict is not None or watchdog.termination.is_asked
        return pickle.dumps(Reply(result, is_spent=is_spent))
    except pytest.skip.Exception as skipped:
        return pickle.dumps(Reply(skip=skipped.msg))
    except BaseException:
        return pickle.dumps(Reply(error=traceback.format_exc()))


@contextlib.contextmanager
def clean_state():
    environment = dict(os.environ)
    directory = Path.cwd()
    logger = logging.getLogger("hvtrain")
    handlers = list(logger.handlers)
    level = logger.level
    # As in a new job, no two ranks draw the same numbers unless the test seeds them alike.
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1000 + current_job().rank)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        os.chdir(directory)
        logger.handlers = handlers
        logger.setLevel(level)
        torch.set_grad_enabled(True)
        torch.set_default_dtype(torch.float32)
        forget_the_run()


def forget_the_run():
    mesh = current_job().mesh
    watchdog = start_watchdog(mesh)
    watchdog.timeout = watchdog.given = watchdog.job_timeout = watchdog.output_dir = None
    mesh.progress.step = 0
    mesh.progress.trained = 0, ""
    mesh.progress.finished = mesh.progress.unfinished = None
    mesh.progress.forget_devices()
    if watchdog.verdict is None:
        mesh.progress.at("set-up")
    mesh.progress.seconds.clear()
    note_leak(0.0)
    gc.collect()  # a Trainer holds its folder's lock until it is collected
    gc.freeze()  # what is left is mostly modules, which the next collection can skip


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
