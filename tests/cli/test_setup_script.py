"""scripts/setup.sh on make-believe machines, where no tool installs or downloads anything."""

import shutil
import subprocess

import pytest

from tests.cli.fake_tools import write_tool
from tests.launch import ROOT

REAL_TOOLS = ["basename", "cat", "cksum", "cp", "dirname", "env", "flock", "mkdir", "rm", "touch"]
# Fails where its arguments match $FAILING, and otherwise leaves what the real one would.
PYTHON = """
echo "python $*" >> "$CALLS"
[[ -n $FAILING && $* =~ $FAILING ]] && exit 1
torch=.venv/lib/python3.11/site-packages/torch-2.13.0.dist-info
case $* in
    "-m venv .venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && touch .venv/Python.h ;;
    *get_path*) echo .venv ;;
    *torch==*) mkdir -p $torch && touch $torch/INSTALLER ;;
esac
"""


class Clone:
    def __init__(self, root):
        self.root = root
        self.output = ""
        (root / "scripts").mkdir()
        shutil.copy(ROOT / "scripts/setup.sh", root / "scripts")
        (root / "pyproject.toml").write_text("first")
        write_tool(root / "bin/python3", PYTHON)
        for name in ["c++", "make", "cmake", "apt-get", "dpkg", "id"]:
            self.add_tool(name, "echo 0")
        for name in REAL_TOOLS:
            if real := shutil.which(name):
                (root / "bin" / name).symlink_to(real)

    def add_tool(self, name, body=""):
        write_tool(self.root / "bin" / name, f'echo "{name} $*" >> "$CALLS"\n{body}')

    def set_up(self, failing="", code=0):
        """Every call that the script made, one to a line."""
        calls = self.root / "calls"
        calls.write_text("")
        ended = subprocess.run(
            [shutil.which("bash"), self.root / "scripts/setup.sh"],
            env={"PATH": self.root / "bin", "CALLS": calls, "FAILING": failing, "CUDA_HOME": "/-"},
            capture_output=True,
            text=True,
        )
        self.output = ended.stdout + ended.stderr
        assert ended.returncode == code, self.output
        return calls.read_text()


@pytest.fixture
def clone(tmp_path):
    return Clone(tmp_path)


def torch_installs(calls):
    return [line for line in calls.splitlines() if "torch==" in line]


def test_a_fresh_machine_gets_everything_and_a_second_run_installs_nothing(clone):
    calls = clone.set_up()
    order = ["-m venv", "openmpi-bin", "torch==", "--editable .[dev]", "install-horovod"]
    assert sorted(order, key=calls.index) == order
    assert clone.set_up() == "python -m hvtrain install-horovod\n"


def test_changed_requirements_are_installed_and_torch_is_kept(clone):
    clone.set_up()
    (clone.root / "pyproject.toml").write_text("second")
    calls = clone.set_up()
    assert "--editable" in calls
    assert not torch_installs(calls)


def test_a_set_up_that_stopped_half_way_goes_on(clone):
    assert "install-horovod" not in clone.set_up(failing="--editable", code=1)
    assert "--editable" in clone.set_up()


def test_a_half_installed_package_is_installed_again(clone):
    clone.set_up()
    next(clone.root.glob(".venv/**/torch-*/INSTALLER")).unlink()
    assert torch_installs(clone.set_up())


def test_without_a_gpu_the_default_torch_is_the_last_resort(clone):
    own_index, pytorch_index, default = torch_installs(clone.set_up(failing=r"\+cpu"))
    assert own_index.endswith("+cpu")
    assert "--retries 0 --timeout 10 --index-url" in pytorch_index
    assert "+cpu" not in default
    assert "several GB" in clone.output


@pytest.mark.parametrize("toolkit", [True, False])
def test_a_gpu_gets_a_cuda_torch_only_where_horovod_can_be_built_for_it(clone, toolkit):
    clone.add_tool("nvidia-smi", "echo 'GPU 0: NVIDIA H100'")
    if toolkit:
        clone.add_tool("nvcc")
    (install,) = torch_installs(clone.set_up())
    assert install.endswith("+cpu") != toolkit
    assert ("install the toolkit" in clone.output) != toolkit


def test_a_user_with_sudo_is_never_asked_for_a_password(clone):
    clone.add_tool("id", "echo 1000")
    clone.add_tool("sudo")
    calls = [line for line in clone.set_up().splitlines() if line.startswith("sudo")]
    assert all(line.startswith("sudo -n ") for line in calls)
    assert calls[-1].endswith("libopenmpi-dev openmpi-bin")


def test_a_user_without_sudo_is_told_what_to_install(clone):
    clone.add_tool("id", "echo 1000")
    clone.add_tool("sudo", "exit 1")
    calls = clone.set_up()
    assert "sudo apt-get install libopenmpi-dev openmpi-bin" in clone.output
    assert "apt-get" not in calls
    assert calls.endswith("install-horovod\n")


def test_set_up_goes_on_where_apt_has_no_open_mpi(clone):
    clone.add_tool("apt-get", "exit 100")
    assert clone.set_up().endswith("install-horovod\n")
    assert "going on without Open MPI" in clone.output


def test_an_old_python_gets_a_remedy(clone):
    assert "-m venv" not in clone.set_up(failing="version_info", code=2)
    assert "PYTHON=" in clone.output
