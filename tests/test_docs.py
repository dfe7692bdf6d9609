"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from voxfuse.cli import app
from voxfuse.graph.simplify.driver import RULES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def test_quick_start(launches):
    exec("\n".join(blocks("quick-start.md", "python")), {"__name__": __name__})
    assert launches


@pytest.mark.parametrize(("index", "package"), [(1, "dynamic_network_architectures"), (2, "monai"), (3, "diffusers")])
def test_recipes(device, launches, index, package):
    pytest.importorskip(package)
    examples = blocks("recipes.md", "python")
    exec(examples[0] + f"device = {device.type!r}\n" + examples[index], names := {"__name__": __name__})
    assert launches
    assert names["seen"].fused


@pytest.mark.parametrize("line", "".join(blocks("command-line.md", "sh")).splitlines())
def test_commands(line, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, heading in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists(), target
        if heading:
            assert f"# {heading.replace('-', ' ')}\n" in (page.parent / target).read_text().lower(), heading


def test_every_rule_is_listed():
    page = (ROOT / "docs/fusion.md").read_text()
    assert all(f"| {rule.__name__.replace('_', ' ')} |" in page for rule in RULES)
