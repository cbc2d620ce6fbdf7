"""The package as users get it: built from the checkout's files, and run somewhere else."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version

import pytest

import hvtrain
from tests.launch import ROOT, free_port

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BUILD_INPUTS = ("pyproject.toml", "setup.py", "README.md", "LICENSE")
OPTIONAL = ("lmdb", "lz4", "msgpack", "tensorboard", "sklearn", "transformers")


def run(*command, cwd=None, code=0):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"HVTRAIN_CHECK_STREAMS": "0", "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    output = ended.stdout + ended.stderr
    assert ended.returncode == code, output
    return output


def hvtrain_without(modules, *arguments, cwd, code=0):
    hide = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))"
    program = f"{hide}; from hvtrain.cli.main import main; main()"
    return run(sys.executable, "-c", program, *arguments, cwd=cwd, code=code)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, because building writes into the source folder."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(
        ROOT / "hvtrain", folder / "hvtrain", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in BUILD_INPUTS:
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    copy = shutil.copytree(source, folder / "source")
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(folder)!r})"
    run(sys.executable, "-c", build, cwd=copy)
    return next(folder.glob("hvtrain-*.whl"))


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(source, wheel):
    files = {str(path.relative_to(source)) for path in source.glob("hvtrain/**/*.*")}
    assert {"hvtrain/py.typed", "hvtrain/cli/report/page.html"} <= files
    with zipfile.ZipFile(wheel) as archive:
        packed = set(archive.namelist())
    metadata = {name for name in packed if ".dist-info/" in name}
    assert packed - metadata == files
    assert any(name.endswith("/LICENSE") for name in metadata)


def test_every_public_name_exists():
    assert [name for name in hvtrain.__all__ if not hasattr(hvtrain, name)] == []


def test_help_needs_neither_torch_nor_an_extra(tmp_path):
    output = hvtrain_without(("torch", "horovod", *OPTIONAL), "--help", cwd=tmp_path)
    for command in ("train", "infer", "prepare", "check", "plan", "doctor", "report", "demo"):
        assert f" {command} " in output


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["demo", "--output_dir", "run"], "demo"),
        (["train", "--config", ROOT / "examples/configs/vqa-base.json"], "uniter"),
        (["train", "--pretrained_model", "model"], "finetune"),
        (["prepare", "nlvr2", "lines.jsonl", "--output", "db"], "prepare"),
    ],
)
def test_a_missing_extra_gets_the_command_that_installs_it(arguments, extra, tmp_path):
    output = hvtrain_without(OPTIONAL, *arguments, cwd=tmp_path, code=2)
    assert f"pip install '.[{extra}]'" in output
    assert extra in PROJECT["optional-dependencies"]
    assert not any(tmp_path.iterdir())


def git_url(source, folder):
    shutil.copytree(source, folder)
    git = ["git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "The package")
    return f"git+file://localhost{folder}"  # an older pip refuses a URL that has no host


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_environment_runs_the_demo_and_an_example_without_horovod(
    origin, source, wheel, tmp_path, request
):
    url = wheel.as_uri() if origin == "wheel" else git_url(source, tmp_path / "repository")
    tools = tmp_path / "environment/bin"
    run(sys.executable, "-m", "venv", tools.parent)
    request.addfinalizer(lambda: shutil.rmtree(tools.parent))  # pytest would keep its gigabytes
    install = [tools / "pip", "install", "--no-compile"]
    torch = version("torch")  # left to itself, pip would take a CUDA build of several gigabytes
    if build := torch.partition("+")[2]:
        index = ["--index-url", f"https://download.pytorch.org/whl/{build}"]
        own_index = subprocess.run([*install, "--no-deps", f"torch=={torch}"], capture_output=True)
        if own_index.returncode:
            run(*install, "--no-deps", *index, f"torch=={torch}")
    run(*install, f"torch=={torch}", f"hvtrain[demo,pretrained] @ {url}")

    where = run(tools / "python", "-c", "import hvtrain; print(hvtrain.__file__)", cwd=tmp_path)
    assert where.startswith(str(tools.parent))
    assert "No module" in run(tools / "python", "-c", "import horovod", cwd=tmp_path, code=1)
    run(tools / "hvtrain", "demo", "--output_dir", "demo", cwd=tmp_path)
    summary = json.loads((tmp_path / "demo/summary.json").read_text())
    assert summary["engine"] == "local"
    assert summary["accuracy"] >= 0.9
    run(
        tools / "hvtrain", "report", ROOT / "tests/formats/run-v1", "--output", "page", cwd=tmp_path
    )
    assert "<html" in (tmp_path / "page").read_text()

    shutil.copy(ROOT / "examples/finetune_causal_lm.py", tmp_path)
    (tmp_path / "book.txt").write_text("Purple gradients nibble seven pipelines.\n" * 4)
    flags = ["--model", "distilbert/distilgpt2", "--stages", "2", "--output_dir", "tuned"]
    ranks = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    run(tools / "torchrun", *ranks, "finetune_causal_lm.py", "book.txt", *flags, cwd=tmp_path)
    assert (tmp_path / "tuned/model/config.json").exists()
