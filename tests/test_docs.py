"""The manual's programs and commands run, its links lead somewhere, and its reference is whole."""

import contextlib
import inspect
import io
import logging
import os
import re
import shutil

import pytest

import hvtrain
from tests.manual import MODEL, PAGES, assert_shows, blocks_of, run_commands

ROOT = PAGES[0].parent


def pages_that_run(language):
    return [page for page in PAGES if any(block.is_run for block in blocks_of(page, language))]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    return pytest.importorskip("tests.finetune.tiny").save_model(tmp_path_factory.mktemp("model"))


def run_program(page, folder):
    """A page's blocks follow on from each other."""
    os.chdir(folder)
    names = {"__name__": "__main__"}
    for block in blocks_of(page, "python"):
        if block.is_run:
            output = io.StringIO()
            logging.getLogger("hvtrain").addHandler(logging.StreamHandler(output))
            with contextlib.redirect_stdout(output):
                exec(compile(block.code, page.name, "exec"), names)
            assert_shows(block, output.getvalue(), is_real=False)


@pytest.mark.parametrize("page", pages_that_run("python"), ids=lambda page: page.name)
def test_a_pages_programs_run(page, pool, tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / MODEL)  # a folder of that name comes before the Hub
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    pool("alone", 1).run(run_program, page, tmp_path)


@pytest.mark.timeout(2000)
@pytest.mark.parametrize("model", ["tiny", pytest.param("real", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("page", pages_that_run("sh"), ids=lambda page: page.name)
def test_a_pages_commands_run(page, model, tiny_model, tmp_path):
    pytest.importorskip("horovod")
    if model == "tiny":
        shutil.copytree(tiny_model, tmp_path / MODEL)
    run_commands(page, tmp_path, is_real=model == "real")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_those_tests(page):
    languages = set(re.findall(r"^```(\w+)", page.read_text(), re.MULTILINE))
    assert languages <= {"python", "sh", "text", "json"}
    assert all(block.is_run or block.file for block in blocks_of(page, "python"))


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 22_400


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("name", hvtrain.__all__)
def test_the_reference_has_every_public_name_and_argument(name):
    reference, thing = (ROOT / "docs/reference.md").read_text(), getattr(hvtrain, name)
    words = [name, *getattr(thing, "__all__", [])]
    if inspect.isclass(thing):
        words += [member for member in vars(thing) if not member.startswith("_")]
    if name in ("Pipeline", "Trainer", "Microbatches", "StepResult", "init", "watch"):
        words += inspect.signature(thing).parameters
    assert [word for word in words if not re.search(rf"`[^`\n]*\b{word}\b", reference)] == []
