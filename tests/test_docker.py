"""The containers' scripts, against stand-ins for Docker. `make image` builds the real thing."""

import csv
import json
import os
import re
import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.cli.fake_tools import write_tool
from tests.launch import ROOT

DOCKER = ROOT / "docker"
FOLDERS = ["te,xt", 'im "g"', "new/résults", "$pre train"]


@pytest.fixture
def launch(tmp_path):
    """Runs launch.sh, where a `docker` prints its arguments."""
    for name in (*FOLDERS[:2], FOLDERS[3]):
        (tmp_path / name).mkdir()
    tools = write_tool(tmp_path / "tools/docker", r"printf '%s\0' " + '"$@"').parent

    def run(*arguments, gpu=False, shell=(), **settings):
        write_tool(tools / "nvidia-smi", "echo GPU 0: A card" if gpu else "exit 9")
        return subprocess.run(
            [*shell, DOCKER / "launch.sh", *arguments],
            cwd=tmp_path,
            env={"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"} | settings,
            capture_output=True,
            text=True,
        )

    return run


def words_of(ended):
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.split("\0")[:-1]


def values_of(flag, words):
    """As Docker reads them."""
    return list(csv.reader(words[at + 1] for at, word in enumerate(words) if word == flag))


def test_the_launch_script_mounts_uniters_folders_whatever_their_names(launch, tmp_path):
    words = words_of(launch(*FOLDERS, "echo", "two words"))
    text, images, output, pretrained = (f"src={tmp_path / name}" for name in FOLDERS)
    assert values_of("--mount", words) == [
        ["type=bind", f"src={tmp_path}", "dst=/src"],
        ["type=bind", text, "dst=/txt", "readonly"],
        ["type=bind", images, "dst=/img", "readonly"],
        ["type=bind", pretrained, "dst=/pretrain", "readonly"],
        ["type=bind", output, "dst=/storage"],
    ]
    assert (tmp_path / FOLDERS[2]).is_dir()
    assert words[-3:] == ["hvtrain:cpu", "echo", "two words"]


@pytest.mark.parametrize(
    ("gpu", "settings", "gpus", "image"),
    [
        (False, {}, [], "hvtrain:cpu"),
        (True, {}, [["all"]], "hvtrain:cuda"),
        (True, {"CUDA_VISIBLE_DEVICES": "0,2"}, [["device=0,2"]], "hvtrain:cuda"),
        (True, {"CUDA_VISIBLE_DEVICES": ""}, [], "hvtrain:cpu"),
        (True, {"HVTRAIN_IMAGE": "mine"}, [["all"]], "mine"),
    ],
)
def test_the_launch_script_chooses_gpus_and_image(launch, gpu, settings, gpus, image):
    words = words_of(launch(*FOLDERS, gpu=gpu, **settings))
    assert (values_of("--gpus", words), words[-1]) == (gpus, image)
    assert values_of("--ulimit", words) == ([["memlock=-1"]] if gpus else [])


def test_the_launch_script_takes_another_limit_on_locked_memory(launch):
    words = words_of(launch(*FOLDERS, gpu=True, HVTRAIN_MEMLOCK="8388608"))
    assert values_of("--ulimit", words) == [["memlock=8388608"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(FOLDERS[:3], "usage:"), (["absent", *FOLDERS[1:]], "absent is not a folder")],
)
def test_the_launch_script_refuses_bad_arguments(launch, arguments, message, tmp_path):
    ended = launch(*arguments)
    assert (ended.returncode, ended.stdout) == (2, "")
    assert message in ended.stderr
    assert not (tmp_path / "new").exists()


def test_sourcing_the_launch_script_spares_the_shell(launch):
    ended = launch(shell=["bash", "-c", 'source "$0"; false; echo "still here"'])
    assert ended.stdout == "still here\n"


def test_with_ssh_refuses_to_start_without_a_key(tmp_path):
    env = os.environ | {"HOME": str(tmp_path), "HVTRAIN_SSH_KEY": str(tmp_path / "absent")}
    ended = subprocess.run([DOCKER / "with-ssh.sh"], env=env, capture_output=True, text=True)
    assert ended.returncode == 2
    assert "ssh-keygen" in ended.stderr
    assert not any(tmp_path.iterdir())


@pytest.fixture(scope="module")
def hosts():
    """The two services, as Docker Compose merges them. That needs no engine."""
    for compose in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(compose[0]):
            version = subprocess.run([*compose, "version", "--short"], capture_output=True)
            if version.returncode == 0 and not version.stdout.startswith(b"1."):
                break
    else:
        pytest.skip("needs Docker Compose 2 or newer")

    def merge(*files, **settings):
        env = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
        ended = subprocess.run(
            [*compose, *(f"--file={DOCKER / name}" for name in files), "config", "--format=json"],
            env=env | {"OUTPUT": ".", "SSH_KEY": "key"} | settings,
            capture_output=True,
            text=True,
        )
        assert ended.returncode == 0, ended.stderr
        services = json.loads(ended.stdout)["services"]
        return services["first"], services["second"]

    return merge


def test_the_compose_file_alone_needs_no_gpu(hosts):
    for host in hosts("compose.yaml"):
        assert host["image"] == "hvtrain:cpu"
        assert not host.keys() & {"deploy", "gpus", "runtime", "ulimits"}


@pytest.mark.parametrize(
    ("settings", "gpus", "image", "memlock"),
    [
        ({}, "01", "hvtrain:cuda", -1),
        ({"FIRST_GPU": "3", "SECOND_GPU": "2"}, "32", "hvtrain:cuda", -1),
        ({"HVTRAIN_IMAGE": "mine", "HVTRAIN_MEMLOCK": "8388608"}, "01", "mine", 8388608),
    ],
)
def test_the_gpu_override_gives_each_host_its_own_gpu(hosts, settings, gpus, image, memlock):
    merged = hosts("compose.yaml", "compose.gpu.yaml", **settings)
    for host, gpu in zip(merged, gpus, strict=True):
        assert (host["image"], host["ulimits"]) == (image, {"memlock": memlock})
        assert host["deploy"]["resources"]["reservations"]["devices"] == [
            {"driver": "nvidia", "device_ids": [gpu], "capabilities": ["gpu"]}
        ]


def read_pins():
    lines = re.findall(r"^(.+)==(.+)$", (DOCKER / "constraints.txt").read_text(), re.MULTILINE)
    return {canonicalize_name(name): pin for name, pin in lines}


def test_the_cuda_image_pins_apex_and_what_builds_it():
    recipe = (DOCKER / "Dockerfile.cuda").read_text()
    assert re.search(r"^ARG APEX_TAG=([0-9a-f]{40}|\d\d\.\d\d)$", recipe, re.MULTILINE)
    (tools,) = re.findall(r"pip install --no-cache-dir ([a-z ]+) \\$", recipe, re.MULTILINE)
    assert set(tools.split()) <= read_pins().keys()


def test_the_images_pin_every_requirement_at_a_version_that_it_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    pins = read_pins()
    wanted = [*project["dependencies"], *extras["uniter"], *extras["demo"], *extras["prepare"]]
    for requirement in map(Requirement, wanted):
        if requirement.name not in ("hvtrain", "torch"):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_scripts_pass_shellcheck():
    scripts = [*DOCKER.glob("*.sh"), *ROOT.glob("scripts/*.sh")]
    ended = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout
