import json
import os
import re
import shutil
import subprocess
import sys
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import hvtrain
from hvtrain.cli.report import charts
from hvtrain.cli.report.reading import read_faults
from hvtrain.report import make_report, write_report
from tests.cli.in_process import hvtrain_command
from tests.faults import unchecked
from tests.launch import ROOT
from tests.pool import Ranks, on_pool
from tests.toys import make_trainer, mlp, vector_batch

MARKUP = '<img src=x onerror="document.title=1"> [red]{{ 7*7 }}\x1b[2J'


class Logarithm(nn.Module):
    def forward(self, x):
        return torch.log(x + 50)


def train_until_a_fault(folder, stages_are_ranks=False):
    """A NaN input at step 3 is dropped. At step 6, stage 1 makes one in micro-batch 2."""
    hvtrain.init(stages=3 if stages_are_ranks else 1)
    torch.manual_seed(0)
    layers = {"first": nn.Linear(4, 8), "mix": nn.Linear(8, 8), "squash": Logarithm()}
    model = nn.Sequential(OrderedDict(layers, head=nn.Linear(8, 1)))
    pipe = hvtrain.Pipeline(model, ["cpu"] * (1 if stages_are_ranks else 3), ["mix", "head"], 4)
    optimizer = torch.optim.SGD(pipe.parameters(), lr=1e-3)
    trainer = hvtrain.Trainer(
        pipe, optimizer, nn.functional.mse_loss, on_fault="skip", max_skips=1, output_dir=folder
    )
    with pytest.raises(hvtrain.TrainingFault):
        for step in range(1, 7):
            inputs = torch.randn(8, 4)
            inputs[0] *= torch.nan if step == 3 else 1
            inputs[4] *= 1e4 if step == 6 else 1
            trainer.step(inputs, torch.zeros(8, 1))


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train_until_a_fault(folder)
    return folder


@pytest.fixture
def run(recorded, tmp_path):
    return shutil.copytree(recorded, tmp_path / "l'été [bold]")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def cells(self):
        """The maps' cells in reading order, by the first letter of their state."""
        return "".join(own["class"][0] for tag, own in self.elements if tag == "td")


def page_of(folder):
    return Page((folder / "report.html").read_text("utf-8"))


def edit_verdict(folder, change):
    [path] = folder.glob("faults/*nonfinite-forward.json")
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


def assert_shows_the_fault(folder, ranks=1):
    ran = hvtrain_command("report", folder)
    assert ran.code == 0
    assert ran.out.startswith("nonfinite-forward: step 6")
    assert "survived: 1 bad-input" in ran.out
    page = page_of(folder)
    assert page.text.index("'squash' made nan") < page.text.index("Where it began")
    assert page.cells()[:24] == "cccc" + "ccoc" + "ccrc" + 3 * "ccrc"
    assert page.cells()[24:36] == "occc" + "rccc" + "rccc"
    # Loss, rate and weights; three norms and two boundaries each way; each rank's time and memory.
    assert sum(tag == "svg" for tag, _ in page.elements) == 10 + 2 * ranks


def test_a_real_fault_is_shown_where_it_was_born(run):
    assert_shows_the_fault(run)
    assert_shows_the_fault(run)  # over its own page
    events = json.loads((run / "report.timeline.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == 3 * 4 * 2
    assert "cost model" in events[0]["args"]["name"]


@on_pool(Ranks("mpi", 3, stages=3))
def test_the_evidence_of_several_ranks_makes_the_same_page(job, tmp_path):
    train_until_a_fault(tmp_path, stages_are_ranks=True)
    if job.rank == 0:
        assert_shows_the_fault(tmp_path, ranks=3)


def test_charts_plot_the_recorded_values(run):
    verdict = read_faults(run)[0][0]
    losses = {record["step"]: record["loss"] for record in verdict.by_rank("history")[0]}
    chart = charts.chart_history(verdict, [3, 99]).run[0]
    assert [step for _, step in chart.nonfinite] == [3, 6]
    assert [step for _, step in chart.events] == [3]
    assert chart.outline.count("M") == 2
    finite = [losses[step] for step in (1, 2, 4, 5)]
    points = {float(x): float(y) for x, y in re.findall(r"[ML]([\d.]+) ([\d.]+)", chart.outline)}
    heights = [(charts.BOTTOM - y) / (charts.BOTTOM - charts.TOP) for y in points.values()]
    expected = [(loss - min(finite)) / (max(finite) - min(finite)) for loss in finite]
    assert heights == pytest.approx(expected, abs=0.01)


def test_a_mask_is_not_shown_as_spread(run):
    mask = {"source": 0, "target": 1, "microbatch": 0, "phase": "forward", "tensor": "mask"}
    mask |= {"min": "-inf", "max": 0.0}
    edit_verdict(run, lambda r: r["evidence"]["context"]["0"]["nonfinite_transfers"].append(mask))
    assert_shows_the_fault(run)


def test_findings_are_shown_without_a_fatal_fault_and_overflows_are_routine(tmp_path):
    model, loader = mlp(), [vector_batch(step) for step in range(40)]
    model[1][0].weight.register_hook(torch.zeros_like)
    options = {"opt_level": "O2", "output_dir": tmp_path}
    with unchecked():
        trainer = make_trainer(model, lambda out, y: 9 * nn.functional.mse_loss(out, y), **options)
        trainer.fit(loader, 90)
    assert hvtrain_command("report", tmp_path).out.startswith("No fault stopped the run")
    page = page_of(tmp_path)
    assert "get a gradient that is exactly zero: '1.0.weight'" in page.text
    marks = [own.get("class") for tag, own in page.elements if tag == "path"]
    assert "overflow" in marks
    assert "nonfinite" not in marks
    assert "{" not in page.text.partition("no fault stopped the run")[2]  # no raw JSON


def test_an_axis_tells_its_ends_apart(run):
    def flatten(report):
        for step in report["evidence"]["history"]["0"]:
            step["loss"] = 2170 + step["step"] / 20

    edit_verdict(run, flatten)
    chart = charts.chart_history(read_faults(run)[0][0], []).run[0]
    assert [label for _, label in chart.levels] == ["2170.1", "2170.3"]


def test_a_report_with_only_stacks_is_shown(tmp_path):
    stack = 'File "train.py", line 3\n  time.sleep(1e9)\n'
    evidence = {"ranks": {0: {"phase": "receive", "stack": None}, 1: {"stack": stack}}}
    fault = make_report("hang", "rank 1 sleeps", "Wake it.", step=2, ranks=[1], evidence=evidence)
    write_report(fault, tmp_path)
    assert hvtrain_command("report", tmp_path).code == 0
    assert stack in page_of(tmp_path).text
    assert not (tmp_path / "report.timeline.json").exists()


def test_a_run_that_survived_says_so(run):
    next(run.glob("faults/*nonfinite-forward.json")).unlink()
    ran = hvtrain_command("report", run / "faults")
    assert ran.out.startswith("No fault stopped the run")
    assert "bad-input: step 3" in ran.out


def test_a_users_text_stays_text_and_nothing_is_fetched(run):
    def mark_up(report):
        report.update(dict.fromkeys(["kind", "message", "advice", "module"], MARKUP + "\ud800"))
        report["evidence"][MARKUP] = MARKUP
        report["evidence"]["context"]["0"]["nonfinite_transfers"][0]["tensor"] = MARKUP

    edit_verdict(run, mark_up)
    ran = hvtrain_command("report", run)
    assert ran.code == 0
    assert MARKUP.replace("\x1b", "\\x1b") in ran.out
    assert "\x1b" not in ran.out
    page = page_of(run)
    assert page.text.count(MARKUP) >= 6
    assert not {"img", "script", "link"} & {tag for tag, _ in page.elements}
    assert not {"src", "href", "onerror"} & {name for _, own in page.elements for name in own}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 1, "kind": "ha', "It is damaged"),
        ('{"version": 2}', "version 2 report, and this hvtrain reads version 1. Upgrade"),
        ('{"version": 1, "kind": 7}', "kind is 7"),
        ("[" * 100_000, "nested too deeply"),
        ("", "It is damaged"),
    ],
    ids=["cut", "newer", "mistyped", "deep", "empty"],
)
def test_an_unreadable_report_is_named_and_the_rest_are_shown(run, content, message):
    (run / "faults/step-00000009-hang.json").write_text(content)
    ran = hvtrain_command("report", run)
    assert ran.code == 2
    assert "step-00000009-hang.json" in ran.err
    assert message in ran.err
    assert message in page_of(run).text
    assert ran.out.startswith("nonfinite-forward")


@pytest.mark.parametrize("part", ["history", "context"])
@pytest.mark.parametrize("damage", [7, {"0": 7}, {"0": [{"step": "x"}]}, {"0": {"stages": "inf"}}])
def test_damaged_evidence_never_hides_the_verdict(run, part, damage):
    edit_verdict(run, lambda report: report["evidence"].update({part: damage}))
    ran = hvtrain_command("report", run)
    assert ran.code == 2
    assert "evidence is damaged" in ran.err
    assert "'squash' made nan" in page_of(run).text


def test_a_users_own_page_is_kept(run, tmp_path):
    (run / "report.html").write_text("mine")
    ran = hvtrain_command("report", run)
    assert (ran.code, (run / "report.html").read_text()) == (2, "mine")
    assert hvtrain_command("report", run, "--output", tmp_path / "report.html").code == 0
    assert "'squash' made nan" in page_of(tmp_path).text


def test_folders_without_reports(tmp_path):
    assert "holds no fault reports" in hvtrain_command("report", tmp_path).out
    assert hvtrain_command("report", tmp_path / "absent").code == 2
    assert not list(tmp_path.iterdir())


def test_it_imports_neither_torch_nor_an_extra(run):
    command = [sys.executable, "-X", "importtime", "-m", "hvtrain", "report", run]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {line.split()[-1] for line in ended.stderr.splitlines()}
    assert "jinja2" in imported
    assert not imported & {"torch", "numpy", "lmdb", "transformers"}


@pytest.mark.exhaustive
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_builds_the_page_and_runs_nothing(run, tmp_path):
    edit_verdict(run, lambda report: report.update(module=MARKUP))
    hvtrain_command("report", run)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", (run / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert MARKUP in page.text
    assert "img" not in dict(page.elements)
    assert page.cells() == page_of(run).cells()
