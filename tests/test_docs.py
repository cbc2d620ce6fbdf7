"""The manual's samples run, its links lead somewhere, and its reference is the real surface."""

import inspect
import os
import re
import runpy

import pytest

import hvtrain
from tests.launch import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"(<!-- not run: .+ -->\n)?```python\n((?s:.*?))```")


def script_of(page):
    return "\n".join(code for exempt, code in SAMPLE.findall(page.read_text()) if not exempt)


def run_script(script):
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_samples_run_as_one_script(page, pool, tmp_path, monkeypatch):
    for _, code in SAMPLE.findall(page.read_text()):
        compile(code, page.name, "exec")
    script = tmp_path / "sample.py"
    script.write_text(script_of(page))
    monkeypatch.setenv("HVTRAIN_CHECK_STREAMS", "0")
    pool("alone", 1).run(run_script, script)


def test_several_pages_have_samples_that_run():
    assert len([page for page in PAGES if script_of(page)]) >= 5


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
