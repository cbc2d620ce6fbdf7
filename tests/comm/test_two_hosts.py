"""Jobs across two hosts: network namespaces with names of their own, joined by one cable.

Neither has a route to anywhere else, and neither can resolve the other's name.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
import uuid

import pytest

from hvtrain.pipeline.schedule import SCHEDULES
from tests.cli.fake_tools import write_tool
from tests.faults import assert_fault
from tests.launch import LAUNCHERS, RunningJob, launcher_command, module_of, on_ranks
from tests.pipeline import test_ranks
from tests.pool import Call, Pool
from tests.toys import LanguageModel, Unmodified
from tests.training.test_accidents import TIMEOUT, reports_in, train

pytestmark = pytest.mark.exhaustive

ADDRESSES = FIRST, SECOND = "192.0.2.1", "192.0.2.2"
CABLE = "cable"
_EXEC = ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"]


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Hosts:
    def __init__(self, namespaces, tools, cleanup):
        self._namespaces, self._tools, self._cleanup = namespaces, tools, cleanup
        # horovodrun and mpirun start remote ranks with `ssh [OPTIONS] HOST COMMAND`.
        enter = shlex.join(self._enter(SECOND))
        write_tool(
            tools / "ssh",
            f'while (($#)) && [[ $1 != {SECOND} ]]; do shift; done; shift\n'
            'while [[ $1 == -o ]]; do shift 2; done\n'
            f'exec {enter} bash -c "$*"',
        )  # fmt: skip

    def start(self, launcher, ranks_each, arguments, env=None):
        """The launchers of one job: torchrun has an agent on each host."""
        if launcher == "torchrun":
            agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--no-python"]
            agent += [f"--nproc-per-node={ranks_each}", f"--master-addr={FIRST}"]
            commands = [[*agent, f"--node-rank={node}", sys.executable] for node in range(2)]
        else:
            *horovodrun, python = launcher_command(launcher, 2 * ranks_each)
            slots = ",".join(f"{address}:{ranks_each}" for address in ADDRESSES)
            commands = [[*horovodrun, "-H", slots, "--network-interfaces", CABLE, python]]
        env = {
            "GLOO_SOCKET_IFNAME": CABLE,
            "OMPI_MCA_btl_tcp_if_include": CABLE,
            "PATH": f"{self._tools}{os.pathsep}{os.environ['PATH']}",
            # The other launchers tell the ranks where rank 0 is.
            "HVTRAIN_HOST": FIRST if launcher == "mpi" else "",
        } | (env or {})
        return [
            self._cleanup.enter_context(
                RunningJob("alone", 1, [*_EXEC, *self._enter(host), *command, *arguments], env)
            )
            for host, command in zip(ADDRESSES, commands, strict=False)
        ]

    def pull_the_cable(self):
        ip("-n", self._namespaces[SECOND], "link", "set", CABLE, "down")

    def _enter(self, address):
        # With one name, MPI would take the hosts for one and use shared memory.
        name = self._namespaces[address]
        rename = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]
        return ["ip", "netns", "exec", name, *rename]


@contextlib.contextmanager
def two_hosts(tmp_path_factory):
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "unshare", "hostname"))):
        pytest.skip("making network namespaces needs root, ip, unshare and hostname")
    namespaces = {address: f"hvtrain-{uuid.uuid4().hex[:8]}" for address in ADDRESSES}
    with contextlib.ExitStack() as cleanup:
        for name in namespaces.values():
            try:
                ip("netns", "add", name)
            except subprocess.CalledProcessError as error:
                pytest.skip(f"this system allows no network namespace: {error.stderr}")
            cleanup.callback(ip, "netns", "delete", name)
        far_end = ["peer", "name", CABLE, "netns", namespaces[SECOND]]
        ip("-n", namespaces[FIRST], "link", "add", CABLE, "type", "veth", *far_end)
        for address, name in namespaces.items():
            ip("-n", name, "address", "add", f"{address}/30", "dev", CABLE)
            for link in ("lo", CABLE):
                ip("-n", name, "link", "set", link, "up")
        yield Hosts(namespaces, tmp_path_factory.mktemp("tools"), cleanup)


@pytest.fixture
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory) as made:
        yield made


class PoolOnHosts(Pool):
    """Two replicas of two stages, one on each host."""

    def __init__(self, hosts, launcher):
        super().__init__(launcher, 4, {})
        self._hosts = hosts

    def start_jobs(self, arguments, env):
        return self._hosts.start(self._launcher, 2, arguments, env)

    def run_test(self, test, **arguments):
        self.send(Call(module_of(test), test.__name__, (), arguments, 2, ("job",)))


@pytest.fixture(scope="module", params=LAUNCHERS)
def ranks(request, tmp_path_factory):
    with (
        two_hosts(tmp_path_factory) as hosts,
        contextlib.closing(PoolOnHosts(hosts, request.param)) as pool,
    ):
        yield pool


def wait_for_all(jobs, timeout):
    endings = [job.wait(timeout) for job in jobs]
    output = "\n".join(ended.output for ended in endings)
    assert not any(ended.survivors for ended in endings), output
    return [ended.returncode for ended in endings], output


@pytest.mark.parametrize("build", [LanguageModel, Unmodified])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_tied_weight_matches_one_device(ranks, schedule, build):
    ranks.run_test(test_ranks.test_a_tied_weight_matches_one_device, schedule=schedule, build=build)


def test_a_rank_keeps_only_its_own_stage(ranks, tmp_path):
    ranks.run_test(test_ranks.test_a_rank_keeps_only_its_own_stage, tmp_path=tmp_path)


@pytest.mark.parametrize(
    "test",
    [
        test_ranks.test_consecutive_ranks_hold_a_replica,
        test_ranks.test_the_forward_pass_runs_alone,
        test_ranks.test_long_descriptions_and_odd_tensors_cross,
        test_ranks.test_ranks_agree_on_a_measured_split,
    ],
)
def test_what_works_on_one_host(ranks, test):
    ranks.run_test(test)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_stage_that_hangs_on_the_other_host_is_named(hosts, launcher, tmp_path):
    jobs = hosts.start(launcher, 1, on_ranks(train, 2, tmp_path, "module sleeps", 1))
    codes, output = wait_for_all(jobs, 120)
    assert all(codes), output
    assert len(reports_in(tmp_path)) == 1, output
    assert_fault(reports_in(tmp_path)[0], "hang", ranks=[1], stage=1, phase="forward")


def test_a_pulled_cable_ends_the_ranks_of_both_hosts(hosts, tmp_path):
    jobs = hosts.start("torchrun", 1, on_ranks(train, 2, tmp_path))
    jobs[0].wait_until((tmp_path / "pid-1").exists)
    hosts.pull_the_cable()
    pulled = time.monotonic()
    codes, output = wait_for_all(jobs, 120)
    assert time.monotonic() - pulled < TIMEOUT + 30
    assert all(codes), output
    # Neither side can know which was cut off.
    assert re.findall(r"^rank-lost: step \d+, rank (\d)", output, re.MULTILINE) == ["1", "0"], (
        output
    )
    assert {report["kind"] for report in reports_in(tmp_path)} == {"rank-lost"}


def test_a_host_name_that_peers_cannot_resolve_gets_its_remedy(hosts, tmp_path):
    jobs = hosts.start("mpi", 1, on_ranks(train, 1, tmp_path), {"HVTRAIN_HOST": ""})
    codes, output = wait_for_all(jobs, 120)
    assert all(codes), output
    assert "Set HVTRAIN_HOST" in output
