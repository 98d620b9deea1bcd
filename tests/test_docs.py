"""The manual's code samples and the examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import lamella
from tests.support.tiny import tiny_model

ROOT = Path(__file__).parent.parent
SAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def run(script, folder, *arguments):
    result = subprocess.run([sys.executable, script, *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", [page for page in PAGES if SAMPLE.search(page.read_text())], ids=lambda p: p.name)
def test_a_pages_samples_run(page, tmp_path):
    script = tmp_path / "samples.py"
    script.write_text("\n".join(SAMPLE.findall(page.read_text())))
    run(script, tmp_path)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    run(example, tmp_path, tiny_model(tmp_path / "model"))


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def is_public(name):
    owner = lamella
    for part in name.split("."):
        if part not in getattr(owner, "__all__", dir(owner)):
            return False
        owner = getattr(owner, part)
    return True


def test_the_manual_names_only_what_is_public():
    names = {name for page in PAGES for name in re.findall(r"`lamella\.([\w.]*\w)", page.read_text())}
    ours = re.findall(r"^\| .*? \| (.*)", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE)
    names |= {name for name in re.findall(r"`(\w+\.[\w.]+)`", " ".join(ours)) if not name.startswith("runtime.")}
    assert len(names) > 50
    assert sorted(name for name in names if not is_public(name)) == []
