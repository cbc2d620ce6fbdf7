"""The manual's samples run, its links lead somewhere, and its reference is the real surface."""

import inspect
import re

import pytest

import hvtrain
from tests.launch import ROOT, launch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLE = re.compile(r"(<!-- not run: .+ -->\n)?```python\n((?s:.*?))```")
# One process for all pages, since each would spend longer importing torch than running.
RUNNER = """
import os, runpy, sys
for script in sys.argv[1:]:
    os.chdir(os.path.dirname(script))
    runpy.run_path(script, run_name="__main__")
    print("ran", script)
"""


def test_each_pages_samples_run_as_one_script(tmp_path):
    scripts = []
    for page in PAGES:
        samples = SAMPLE.findall(page.read_text())
        for _, code in samples:
            compile(code, page.name, "exec")
        if runnable := [code for exempt, code in samples if not exempt]:
            (tmp_path / page.stem).mkdir()
            scripts.append(tmp_path / page.stem / "sample.py")
            scripts[-1].write_text("\n".join(runnable))
    output = launch("alone", 1, "-c", RUNNER, *scripts, env={"HVTRAIN_CHECK_STREAMS": "0"}).output
    assert len(scripts) >= 5
    assert [script for script in scripts if f"ran {script}" not in output] == []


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
