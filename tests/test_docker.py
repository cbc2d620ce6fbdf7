"""The containers' scripts, against stand-ins for Docker. `make image` builds the real thing."""

import csv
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


def test_the_images_pin_every_requirement_at_a_version_that_it_allows():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = re.findall(r"^(.+)==(.+)$", (DOCKER / "constraints.txt").read_text(), re.MULTILINE)
    pins = {canonicalize_name(name): pin for name, pin in lines}
    wanted = [*project["dependencies"], *extras["uniter"], *extras["demo"], *extras["prepare"]]
    for requirement in map(Requirement, wanted):
        if requirement.name not in ("hvtrain", "torch"):
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_scripts_pass_shellcheck():
    scripts = [*DOCKER.glob("*.sh"), *ROOT.glob("scripts/*.sh")]
    ended = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout
