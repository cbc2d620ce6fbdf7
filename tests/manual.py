"""Reads the manual's code blocks, and runs a page's commands as a reader would type them.

A comment on the line before a block may say one of these:

    <!-- not run: the reason -->
    <!-- file: train.py -->           the block is saved under that name, for a command to run
    <!-- exits with 1 -->             the status of the block's last command
    <!-- with the real model -->      this output is not that of the tiny stand-in

A `text` block shows what the block before it prints. In it, `...` stands for anything.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from tests.launch import ROOT, launch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BLOCK = re.compile(r"(?:<!-- (.+) -->\n)?```(\w*)\n((?s:.*?))```")
_END = "the block has ended with"


class Block(NamedTuple):
    language: str
    code: str
    note: str
    shown: "Block | None"  # its output

    @property
    def file(self):
        return self.note.removeprefix("file: ") if self.note.startswith("file: ") else None

    @property
    def is_run(self):
        return not self.note.startswith("not run: ") and not self.file


def blocks_of(page, language):
    blocks = []
    for note, kind, code in _BLOCK.findall(page.read_text()):
        block = Block(kind, code, note, None)
        if kind == "text" and blocks and blocks[-1].shown is None:
            blocks[-1] = blocks[-1]._replace(shown=block)
        else:
            blocks.append(block)
    return [block for block in blocks if block.language == language]


def assert_shows(block, output, *, is_real):
    if block.shown is None or (block.shown.note == "with the real model" and not is_real):
        return
    printed = " ".join(output.split())
    position = 0
    for line in block.shown.code.splitlines():
        for part in line.split("..."):
            position = printed.find(" ".join(part.split()), position)
            assert position >= 0, f"{part!r} is not in its place in:\n{output}"


def run_commands(page, folder, *, is_real):
    """In one shell, so that a block may use an earlier one's variables."""
    (folder / "examples").symlink_to(ROOT / "examples")
    for source in (PAGES[0], page):
        for block in blocks_of(source, "python"):
            if block.file:
                (folder / block.file).write_text(block.code)
    blocks = [block for block in blocks_of(page, "sh") if block.is_run]
    lines = [f"cd '{folder}'", f"PATH='{Path(sys.executable).parent}':$PATH"]
    for block in blocks:
        status = int(block.note.removeprefix("exits with ") or 0)
        lines.append("set +e" if status else "set -e")
        lines += [block.code, f'echo "{_END} $?"']
    (folder / "page.sh").write_text("\n".join(lines))
    shell = f"import os; os.execlp('bash', 'bash', '{folder}/page.sh')"
    # torchrun is to choose a free port on loopback, since other tests may be running it too.
    env = {"HVTRAIN_CHECK_STREAMS": "0", "PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1"}
    ended = launch("alone", 1, "-c", shell, env=env, timeout=1800 if is_real else 280)
    outputs = re.split(rf"{_END} (\d+)\n", ended.output)
    for block, output, status in zip(blocks, outputs[::2], outputs[1::2], strict=False):
        assert int(status) == int(block.note.removeprefix("exits with ") or 0), output
        assert_shows(block, output, is_real=is_real)
    assert len(outputs) == 2 * len(blocks) + 1, ended.output
