"""What can be checked in the manual without running it."""

import functools
import os
import re

import pytest
import typer

from marl_arena import cli
from tests.docs import api, pages, programs
from tests.e2e.commands import ROOT


def test_the_commands_in_sentences_and_tables_have_such_verbs_flags_and_targets():
    make = functools.cache(programs.make)
    for page in pages.PAGES:
        for span in pages.spans(page):
            program, *words = span.removeprefix(".venv/bin/").split() or [""]
            if program == "make" and words:
                assert make(*words) == 0, f"{page}: {span}"
            elif program == "marl":
                command = typer.main.get_command(cli.app)
                while words and words[0].isalpha() and hasattr(command, "commands"):
                    assert words[0] in command.commands, f"{page}: {span}"
                    command = command.commands[words.pop(0)]
                flags = {"--help", *(flag for option in command.params for flag in option.opts)}
                assert flags >= set(re.findall(r"--[\w-]+", span)), f"{page}: {span}"


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_link_leads_to_a_file_and_a_heading_that_exist(page):
    for link in pages.links(page):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in pages.anchors(os.path.relpath(target, ROOT)), link


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in pages.links("README.md")}
    assert linked >= {f"docs/{path.name}" for path in ROOT.glob("docs/*.md")}


def test_the_api_reference_is_that_of_the_docstrings():
    assert api.PAGE.read_text("utf-8") == api.reference(), "run `make api`"
