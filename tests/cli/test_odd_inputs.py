"""Users' text stays text, and odd files get a quick answer."""

import csv
import json

import pytest

from hvtrain.cli.report.charts import chart_history
from hvtrain.cli.report.reading import read_faults
from hvtrain.files import write_csv
from hvtrain.report import make_report, write_report
from hvtrain.runs import RUN_FILE, UNPUBLISHED, Run, begin_run, newest_run
from tests.cli.in_process import hvtrain_command


@pytest.mark.parametrize("cell", ["a\r=1+1", "a\n=1+1", "a\r\n"])
def test_a_line_break_in_a_cell_stays_in_its_row(cell, tmp_path):
    write_csv(tmp_path / "results.csv", [(cell, True), ("b", False)])
    with (tmp_path / "results.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [[cell, "True"], ["b", "False"]]


def test_a_refusal_sends_no_control_character_to_the_terminal(tmp_path):
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"adv_\x1b[2J": 1}))
    code, _, said = hvtrain_command("check", "--no-data", "--config", config)
    assert code == 2
    assert "adv_" in said
    assert "\x1b" not in said


def test_a_huge_run_file_is_not_read_whole(tmp_path):
    with (tmp_path / RUN_FILE).open("wb") as file:
        file.truncate(2**40)  # sparse
    assert newest_run(tmp_path) == Run()


def test_a_history_of_thousands_of_stages_is_charted_in_part(tmp_path):
    history = [{"step": n, "stages": {str(n): {"norm": 1}}} for n in range(2000)]
    report = make_report("hang", "x", "", step=1, ranks=[0], evidence={"history": {"0": history}})
    write_report(report, tmp_path)
    [fault], _ = read_faults(tmp_path)
    assert len(chart_history(fault, []).stages) == 256


def test_reports_that_were_kept_from_an_upload_are_found_and_so_is_their_page(tmp_path):
    kept = tmp_path / UNPUBLISHED
    kept.mkdir()
    begin_run(kept, [])
    write_report(make_report("hang", "it hung", "", step=1, ranks=[0]), kept)
    assert "it hung" in hvtrain_command("report", tmp_path).out
    assert list(tmp_path.iterdir()) == [kept]
