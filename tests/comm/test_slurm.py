"""The manual's Slurm recipe, on a real cluster of one node.

The cluster has a network, a host name and a tree of processes of its own. So it can reach nothing
else, and all of it ends with the test.
"""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import hvtrain
from tests.launch import ROOT, launch, on_ranks
from tests.toys import Oracle, assert_close, make_trainer, mlp, vector_batch

pytestmark = pytest.mark.exhaustive

BATCHES = [vector_batch(seed) for seed in range(7)]
STEPS_AFTER_THE_RESUME = 3
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "srun", "scontrol", "ip", "unshare", "hostname")
_ISOLATED = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
_EXEC = ["-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"]
_LONG_MINUTES = 30
_WAIT_SECONDS = 300
_CONFIGURATION = """
ClusterName=one
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/none
CredType=cred/none
# A job that is queued again waits until its old credentials have expired.
AuthInfo=cred_expire=20
MessageTimeout=60
SlurmUser=root
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
NodeName=node NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=16 State=UNKNOWN
PartitionName=all Nodes=node Default=YES State=UP
"""


def recipe():
    """As the page has it, but for the cards, which this cluster lacks."""
    page = (ROOT / "docs/launching.md").read_text()
    script = re.search(r"### Slurm\n.*?```sh\n(.*?)```", page, re.DOTALL)[1]
    return re.sub(r" --gpus-per-node=\d+", "", script)


def train():
    """The recipe's `train.py`. No regular save comes, which could hide one that was missed."""
    job = hvtrain.init(stages=2)
    start = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    trainer = make_trainer(mlp(), output_dir="run", save_every=10**6)
    steps = []

    def on_step(result):
        steps.append(result.step)
        if job.rank == 0:
            Path(f"steps-{start}.json").write_text(json.dumps(steps))
        if start == 0:
            time.sleep(1)
        elif len(steps) == STEPS_AFTER_THE_RESUME:
            trainer.stop()

    trainer.fit(BATCHES, 10**6, on_step)
    weights = trainer.pipe.state_dict()
    if job.rank == 0:
        save_file(weights, "weights.safetensors")


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def wait_until(condition, what):
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            logs = [*Path().glob("*.log"), *Path().glob("slurm-*.out")]
            texts = [f"{path}:\n{path.read_text()[-3000:]}" for path in logs]
            sys.exit("\n".join([f"{what} never happened", *texts]))
        time.sleep(1)


def start_cluster(folder):
    run("ip", "link", "set", "lo", "up")
    # Slurm resolves with AI_ADDRCONFIG, which fails while 127.0.0.1 is the only address.
    run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    run("hostname", "localhost")
    Path("spool").mkdir()
    Path("slurm.conf").write_text(_CONFIGURATION.format(folder=folder))
    os.environ["SLURM_CONF"] = f"{folder}/slurm.conf"
    for daemon in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "node"]):
        with Path(f"{daemon[0]}.log").open("w") as log:
            subprocess.Popen(daemon, stdout=log, stderr=subprocess.STDOUT)

    def is_idle():
        node = subprocess.run(["scontrol", "show", "node"], capture_output=True, text=True)
        return "State=IDLE " in node.stdout

    wait_until(is_idle, "the node's start")


def follow_the_recipe(folder):
    """The first process of the namespaces. It leaves Slurm's last word on the job in a file."""
    os.chdir(folder)
    start_cluster(folder)
    Path("job.sh").write_text(recipe())
    Path("train.py").write_text("from tests.comm.test_slurm import train\n\ntrain()\n")
    size = ["--nodes=1", "--ntasks-per-node=2", f"--time={_LONG_MINUTES}"]
    submitted = time.monotonic()
    job = run("sbatch", "--parsable", *size, "job.sh").strip()

    def shown():
        return run("scontrol", "show", "job", job)

    def has_ended():
        return not re.search("JobState=(PENDING|RUNNING|COMPLETING)", shown())

    def is_queued_again():
        return "JobState=PENDING" in shown() and "Restarts=1" in shown()

    wait_until(lambda: Path("steps-0.json").exists() or has_ended(), "the first step")
    # The limit is brought near only now, so that the signal finds the job training however slowly
    # it has started. The next start is held back until the job has its long limit again.
    run("scontrol", "update", "PartitionName=all", "State=DOWN")
    minutes = math.ceil((time.monotonic() - submitted + 90) / 60)
    subprocess.run(["scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}"])
    wait_until(lambda: is_queued_again() or has_ended(), "the requeue")
    subprocess.run(["scontrol", "update", f"JobId={job}", f"TimeLimit={_LONG_MINUTES}"])
    run("scontrol", "update", "PartitionName=all", "State=UP")
    wait_until(has_ended, "the job's end")
    Path("job.txt").write_text(shown())


def require_slurm():
    if not all(map(shutil.which, _PROGRAMS)):
        pytest.skip("needs `apt-get install slurmctld slurmd slurm-client libpmix-dev iproute2`")
    if not (find_spec("horovod") and find_spec("mpi4py")):
        pytest.skip("needs Horovod with MPI; run `hvtrain install-horovod`")
    if os.geteuid() != 0 or subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs root, and a system that allows namespaces")


@pytest.mark.timeout(5 * _WAIT_SECONDS)
def test_the_recipe_saves_at_the_signal_is_queued_again_and_resumes(tmp_path):
    require_slurm()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [*_EXEC, *_ISOLATED, sys.executable, *on_ranks(follow_the_recipe, tmp_path)]
    env = {"PATH": path, "OMPI_MCA_btl": "self,vader"}
    launch("alone", 1, *command, timeout=4 * _WAIT_SECONDS, env=env)

    [log] = [path.read_text() for path in tmp_path.glob("slurm-*.out")]
    job = (tmp_path / "job.txt").read_text()
    assert {"JobState=COMPLETED", "Restarts=1", "ExitCode=0:0"} <= set(job.split()), job + log
    assert "exit code 75" in log
    assert list(tmp_path.glob("run/faults/*")) == []

    before, after = (json.loads((tmp_path / f"steps-{n}.json").read_text()) for n in range(2))
    steps = before + after
    assert steps == list(range(1, len(steps) + 1))
    oracle = Oracle(mlp())
    for index in range(len(steps)):
        oracle.step(BATCHES[index % len(BATCHES)])
    assert_close(load_file(tmp_path / "weights.safetensors"), dict(oracle.model.state_dict()))
