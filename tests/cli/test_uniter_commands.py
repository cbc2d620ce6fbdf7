import runpy
import subprocess
import sys

import pytest

from hvtrain.cli.main import main
from hvtrain.uniter.config.options import OPTIONS_OF_TASK
from tests.launch import ROOT

CONFIG = ROOT / "examples/configs/vqa-base.json"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*words, entry=main):
        monkeypatch.setattr(sys, "argv", ["hvtrain", *map(str, words)])
        monkeypatch.setattr("hvtrain.monitoring.logs.log_to_terminal", lambda: None)
        with pytest.raises(SystemExit) as ended:
            entry()
        return ended.value.code, "".join(capsys.readouterr())

    return run


def test_check_prints_the_effective_batch_and_offers_to_keep_it(run):
    flags = ["--train_batch_size=1000", "--gradient_accumulation_steps", 3, "--pipeline_stages", 2]
    code, output = run("check", "--config", CONFIG, "--no-data", "--replicas", 2, *flags)
    assert code == 0
    assert "effective batch: 6,000 tokens" in output
    assert "12,000; add --keep_effective_batch" in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train"], "--config FILE"),
        (["train", "--config", "[red]absent.json"], "Cannot read [red]absent.json"),
        (["train", "--config", CONFIG, "--mount", "/txt"], "PREFIX=FOLDER"),
        (["train", "--config", CONFIG, "--mount", "/img=/absent"], "database /absent/coco_train"),
        (["train", "--config", CONFIG, "--grad_norm", "-2"], "--grad_norm is '-2'"),
        (["infer", "--txt_db", "a"], "needs --img_db"),
        (["demo", "--output_dir", "unused", "--sed", "1"], "Did you mean --seed"),
    ],
)
def test_bad_input_exits_with_2_and_a_message(words, message, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own_folder = ["--output_dir", "run"] if CONFIG in words else []
    code, output = run(*words, *own_folder)
    assert code == 2
    assert message in output
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_gets_the_command_that_installs_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    code, output = run("demo", "--output_dir", "unused")
    assert code == 2
    assert "pip install '.[demo]'" in output


def test_a_bad_config_is_refused_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "hvtrain", "train", "--config", CONFIG]
    ended = subprocess.run([*command, "--seed", "x"], capture_output=True, text=True, cwd=ROOT)
    assert ended.returncode == 2
    assert "pydantic" in ended.stderr
    assert " torch\n" not in ended.stderr


@pytest.mark.parametrize("task", OPTIONS_OF_TASK)
def test_each_task_has_the_originals_entry_point(task, run):
    script = ROOT / "examples" / (f"{task}.py" if "pretrain" in task else f"train_{task}.py")
    code, output = run("--seed", 1, entry=lambda: runpy.run_path(str(script), run_name="__main__"))
    assert code == 2
    assert f"the {task} task needs model_config" in output
