"""Runs the examples in the README and the manual, a page at a time, in an empty folder.

Every `python` block is run, and so is every `$ steadfit` line of a `console` block.
"""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pyro
import pytest
import torch

import steadfit as sf
from steadfit.cli import main

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```(python|console)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_page(page):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        language, code = block.groups()
        if language == "python":
            # Padded, so that a traceback gives the line on the page.
            padding = "\n" * text.count("\n", 0, block.start(2))
            exec(compile(padding + code, str(page), "exec"), names)
        else:
            for command in re.findall(r"^\$ steadfit (.*)", code.replace("\\\n", ""), re.MULTILINE):
                assert main(shlex.split(command)) == 0, command


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng(devices=[]), pyro.get_param_store().scope():
        yield
    plt.close("all")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_examples_run(page):
    run_page(page)


@pytest.mark.parametrize(
    ("block", "failure"),
    [
        ("python\n1 / 0", ZeroDivisionError),
        ("console\n$ steadfit fit no --x x --y y", AssertionError),
    ],
)
def test_a_broken_example_fails(tmp_path, block, failure):
    page = tmp_path / "page.md"
    page.write_text(f"Text\n\n```{block}\n```\n")
    with pytest.raises(failure):
        run_page(page)


def test_the_reference_lists_every_public_name():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in sf.__all__ if not re.search(rf":: [\w.]*\.{name}\b", reference)] == []
