"""Real ranks under a real launcher, kept alive from one test to the next.

A test with a `job` from `on_pool` runs on every rank:

    @on_pool(Ranks("mpi", 2), Ranks("torchrun", 4, stages=2))
    def test_something(job, tmp_path, monkeypatch): ...

A test that looks at the ranks from outside uses the `pool` fixture:

    results = pool("mpi", 2).run(function, argument)

A test may also take parameters that can be pickled. Give an `assert` a message to see its values.
If a rank raises, dies or hangs, the test fails with every rank's traceback, and the next gets new
ranks. Each test starts with the same environment, folder, logger, seeds and watchdog settings;
change anything else through `monkeypatch`.
"""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path

import pytest

from tests.launch import RunningJob, module_of

_START_SECONDS = 180
_CALL_SECONDS = 240
_STRAGGLER_SECONDS = 3  # after one rank has failed, for the others to do so too
_RANKS_KEPT = 12  # each takes 300 to 500 MB, and CI has three workers
# As a pool's `env`: its ranks call `hvd.init` or `init_process_group` before hvtrain sees them.
JOINED_BY_THE_USER = {"HVTRAIN_TEST_JOINED_BY": "user"}


@dataclass(frozen=True)
class Ranks:
    """Where a test runs. On each rank, it becomes the `Job` of `hvtrain.init(stages)`."""

    launcher: str
    size: int
    stages: int = 1
    env: dict[str, str] = field(default_factory=dict)  # what must be set before a rank starts
    exhaustive: bool = False
    tensor_parallel: int = 1

    def __str__(self):
        name = f"{self.launcher}-{self.size // self.stages}x{self.stages}"
        return name if self.tensor_parallel == 1 else f"{name}-tensor{self.tensor_parallel}"


def on_pool(*places):
    """Run the test on the ranks of each of these `Ranks`, which it gets as `job`.

    Its other arguments are sent to the ranks, so they must be plain values, such as `tmp_path`.
    Each rank gets a `monkeypatch` of its own, and the HVTRAIN_ variables that fixtures have set.
    """
    cases = []
    for ranks in places:
        marks = [pytest.mark.exhaustive] if ranks.exhaustive else []
        cases.append(pytest.param(ranks, id=str(ranks), marks=marks))
    return pytest.mark.parametrize("job", cases)


@dataclass
class Call:
    module: str
    name: str
    arguments: tuple
    keywords: dict
    stages: int
    fixtures: tuple[str, ...] = ()  # "job" and "monkeypatch", which each rank makes for itself
    tensor_parallel: int = 1


@dataclass
class Reply:
    result: object = None
    error: str | None = None
    skip: str | None = None
    is_spent: bool = False  # the job has been told to end, so it can serve no further call


class Pool:
    """One job. Between calls its processes are stopped, as Horovod's thread never rests."""

    def __init__(self, launcher, size, env, inherited=os.environ):
        self.size = size
        self.outputs = []  # what each rank printed during the latest call
        self._launcher = launcher
        self._env = env
        self._inherited = inherited
        self._cleanup = None
        self._pids = []

    def run(self, function, *arguments, stages=1, timeout=_CALL_SECONDS, **keywords):
        """Call a module-level function on every rank. Returns the results, in rank order."""
        call = Call(module_of(function), function.__name__, arguments, keywords, stages)
        return self.send(call, timeout)

    def send(self, call, timeout=_CALL_SECONDS):
        __tracebackhide__ = True
        message = pickle.dumps((call, self._settings()))
        try:
            if self._cleanup is None:
                self._start()
            self._signal(signal.SIGCONT)
            for line in self._lines:
                with contextlib.suppress(OSError):  # a dead rank shows when its reply is read
                    line.send_bytes(message)
            replies = self._collect(timeout)
            self._require_success(replies, timeout)
        except BaseException:
            self.close()
            raise
        if any(reply.is_spent for reply in replies):
            self.close()
        else:
            self._signal(signal.SIGSTOP)
        for reply in replies:
            if reply.skip is not None:
                pytest.skip(reply.skip)
        return [reply.result for reply in replies]

    def close(self):
        """Kill the job. The next call starts a new one."""
        if self._cleanup is not None:
            self._cleanup.close()
        self._cleanup = None
        self._pids = []

    def start_jobs(self, arguments, env):
        """The launchers of the ranks."""
        return [RunningJob(self._launcher, self.size, arguments, env, self._inherited)]

    def _settings(self):
        """The variables of hvtrain's that the running test or its fixtures have set."""
        return {
            name: value
            for name, value in os.environ.items()
            if name.startswith("HVTRAIN_") and value != self._inherited.get(name)
        }

    def _start(self):
        size = self.size
        self._cleanup = cleanup = contextlib.ExitStack()
        folder = Path(tempfile.mkdtemp(prefix="hvtrain-pool-"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(str(folder / "socket"))
        listener.listen(size)
        env = {
            "PYTHONHASHSEED": "random",
            "OMPI_MCA_orte_tmpdir_base": str(folder),  # a killed launcher leaves its files
            "HOROVOD_CYCLE_TIME": "1",  # Horovod's own, since tiny models mostly wait for it
        }
        self._jobs = self.start_jobs(["-m", "tests.pool_rank", folder], env | self._env)
        for job in self._jobs:
            cleanup.enter_context(job)

        joined = {}
        for _ in range(size):
            self._jobs[0].wait_until(lambda: wait([listener], 0.1), _START_SECONDS)
            line = cleanup.enter_context(Connection(listener.accept()[0].detach()))
            rank, pid = line.recv()
            joined[rank] = line, pid
        self._lines = [joined[rank][0] for rank in range(size)]
        self._rank_pids = [joined[rank][1] for rank in range(size)]
        self._logs = [
            cleanup.enter_context((folder / f"rank-{rank}.log").open(errors="replace"))
            for rank in range(size)
        ]
        self._pids = [pid for job in self._jobs for pid in job.pids()]

        # If pytest is killed, this wakes the ranks, which find their lines closed and exit.
        wake = ["sh", "-c", 'read -r _; kill -s CONT "$@"', "sh", *map(str, self._pids)]
        waker = subprocess.Popen(wake, stdin=subprocess.PIPE, start_new_session=True)
        cleanup.enter_context(waker)
        cleanup.callback(waker.kill)

    def _collect(self, timeout):
        """Each rank's reply, or None if it gave none in time."""
        replies = dict.fromkeys(self._lines)
        deadline = time.monotonic() + timeout
        while silent := [line for line, reply in replies.items() if reply is None]:
            ready = wait(silent, max(0, deadline - time.monotonic()))
            if not ready:
                break
            for line in ready:
                try:
                    replies[line] = pickle.loads(line.recv_bytes())
                except (EOFError, OSError):
                    replies[line] = Reply(error="This rank died.")
                if replies[line].error is not None:
                    deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        return list(replies.values())

    def _require_success(self, replies, timeout):
        __tracebackhide__ = True
        problems = {}
        for rank, reply in enumerate(replies):
            if reply is not None and reply.error is not None:
                problems[rank] = reply.error
        when = "after another had failed" if problems else f"after {timeout} s"
        for rank, reply in enumerate(replies):
            if reply is None:
                problems[rank] = f"This rank was still running {when}. Its output has its stack."
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._rank_pids[rank], signal.SIGUSR2)
        if None in replies:
            time.sleep(0.5)  # for the stacks to be written

        self.outputs = [log.read() for log in self._logs]
        printed = [
            f"--- output of rank {rank} ---\n{output}"
            for rank, output in enumerate(self.outputs)
            if output
        ]
        if problems:
            parts = [f"--- rank {rank} ---\n{problem}" for rank, problem in problems.items()]
            if launcher_output := "".join(job.output() for job in self._jobs):
                printed.append(f"--- output of the launcher ---\n{launcher_output}")
            pytest.fail("\n".join(parts + printed), pytrace=False)
        print(*printed, sep="\n", end="")

    def _signal(self, number):
        for pid in self._pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Pools:
    """The session's pools. Those unused for longest are closed when there are too many ranks."""

    def __init__(self):
        self._pools = {}
        self._inherited = dict(os.environ)  # before any test has changed it

    def __call__(self, launcher, size, env=None):
        env = env or {}
        key = launcher, size, frozenset(env.items())
        pool = self._pools.pop(key, None) or Pool(launcher, size, env, self._inherited)
        while self._pools and size + sum(p.size for p in self._pools.values()) > _RANKS_KEPT:
            self._pools.pop(next(iter(self._pools))).close()
        self._pools[key] = pool
        return pool

    def run_test(self, function, arguments, timeout=None):
        """Run a test that `on_pool` has marked."""
        __tracebackhide__ = True
        ranks = arguments["job"]
        fixtures = tuple(name for name in ("job", "monkeypatch") if name in arguments)
        keywords = {name: value for name, value in arguments.items() if name not in fixtures}
        call = Call(module_of(function), function.__name__, (), keywords, ranks.stages, fixtures)
        call.tensor_parallel = ranks.tensor_parallel
        self(ranks.launcher, ranks.size, ranks.env).send(call, timeout or _CALL_SECONDS)

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()
