"""Documented commands run, links resolve, and every option and operator is documented."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

from nnslim.cli.app import app
from tests.helpers.paths import REPOSITORY_ROOT

ROOT = REPOSITORY_ROOT
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_documented_commands_run_in_order(cli, page):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))["main"]()
    Path("demo/digits.onnx").rename("model.onnx")
    for table in Path("demo").glob("*.csv"):
        Path(table.name).write_text(table.read_text().replace(",digit\n", ",label\n"))
    commands = re.findall(r"^    nnslim (.*)", (ROOT / page).read_text("utf-8"), re.MULTILINE)
    assert len(commands) >= 4
    for command in commands:
        run = cli(*shlex.split(re.sub(r"--time \S+", "--time 3s", command)))
        assert run.code == 0 and run.out, f"{command}: {run.err}"


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in get_anchors(target)), f"{file}#{anchor}"
    for script in re.findall(r"python (\S+\.py)", text):
        assert (ROOT / script).exists()


def test_every_option_is_documented():
    manual = set(re.findall(r"--[\w-]+", "".join(page.read_text("utf-8") for page in PAGES)))
    for command in typer.main.get_command(app).commands.values():
        for option in command.params:
            names = {name for name in (*option.opts, *option.secondary_opts) if name.startswith("--")}
            assert not names or names & manual, names


def test_operators_page_is_up_to_date():
    script = runpy.run_path(str(REPOSITORY_ROOT / "docs" / "make_operators.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python docs/make_operators.py"
