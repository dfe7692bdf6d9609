"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import voxfuse
from voxfuse.api.entry import NoGraph
from voxfuse.cli import app
from voxfuse.graph.pipeline import PASSES, Target
from voxfuse.graph.simplify.driver import RULES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/voxfuse"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page):
    exec("\n".join(blocks(page, "python")), names := {"__name__": __name__})
    return names


def test_quick_start(launches):
    seen = run_examples("quick-start.md")["seen"]
    assert launches
    assert blocks("quick-start.md", "text") == [f"{seen}\n"]


@pytest.mark.parametrize("page", ["api.md", "troubleshooting.md"])
def test_examples_of_watch(page):
    seen = run_examples(page)["seen"]
    assert seen.fused + seen.pytorch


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
            assert f"#-{heading}\n" in (page.parent / target).read_text().lower().replace(" ", "-"), heading


def test_every_rule_is_listed():
    page = (ROOT / "docs/fusion.md").read_text()
    assert all(f"| {rule.__name__.replace('_', ' ')} |" in page for rule in RULES)


def test_the_passes_are_listed_in_order():
    section = (ROOT / "docs/architecture.md").read_text().split("## Graph passes")[1].split("\n## ")[0]
    rows = "".join(line for line in section.splitlines() if line.startswith("|"))
    listed = [(name, bool(star)) for name, star in re.findall(r"`(\w+)`(\\\*)?", rows)]
    assert listed == [(each.run.__name__, Target.EXPORT in each.targets) for each in PASSES]


def test_every_public_name_and_variable_is_listed():
    page, source = (ROOT / "docs/api.md").read_text(), "".join(file.read_text() for file in PACKAGE.rglob("*.py"))
    names = [f"voxfuse.{name}" for name in voxfuse.__all__] + voxfuse.nn.__all__ + voxfuse.functional.__all__
    variables = re.findall(r'environ.get\("(VOXFUSE_\w+)"', source)
    assert not [name for name in names + variables if f"`{name}" not in page]


def test_every_reason_for_the_eager_tier_has_advice():
    quoted = re.findall(r"^\| `(.+?)`", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert not [reason for reason in NoGraph if not any(words in reason.value for words in quoted)]


@pytest.mark.parametrize("page", ["architecture.md", "fusion.md"])
def test_paths_exist(page):
    paths = re.findall(r"`([\w.]+/[\w./]*)`", (ROOT / "docs" / page).read_text())
    assert not [path for path in paths if not ((PACKAGE / path).exists() or (ROOT / path).exists())]
