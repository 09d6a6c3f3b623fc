"""The operator docs reference only commands, options and sections that exist."""

import re

import typer

from surefill.cli import app
from tests.operations.support import ROOT

DOCS = ROOT / "docs"
PAGES = {name: (DOCS / f"{name}.md").read_text() for name in ("commands", "runbook", "monitoring")}


def test_every_command_is_listed_and_every_option_shown_exists():
    commands = typer.main.get_command(app).commands
    assert [name for name in commands if not re.search(f"`(surefill )?{name}[` ]", PAGES["commands"])] == []
    for name, arguments in re.findall(r"(?m)(?:^|`)surefill ([a-z-]+)([^`\n]*)", "".join(PAGES.values())):
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", arguments)) <= options, name


def test_every_link_targets_an_existing_section():
    for name, text in PAGES.items():
        for page, anchor in re.findall(r"\]\(([\w./]*)#([\w-]+)\)", text):
            headings = re.findall(r"(?m)^#+ (.*)", (DOCS / (page or f"{name}.md")).read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings], name
