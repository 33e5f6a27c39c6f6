"""The manual's pages, and the code on them."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

from markdown_it import MarkdownIt

from tests.e2e.commands import ROOT

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/**/*.md", "clients/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]
_HEADING = re.compile(r"(?:#|//) (?P<file>[\w/-]+\.\w+)(?:, \w+ by: (?P<command>.+))?\n")


@dataclass(frozen=True)
class Block:
    where: str
    language: str
    text: str

    @property
    def file(self):
        """What its first line calls it, as in `# bot.py`."""
        return (heading := _HEADING.match(self.text)) and heading["file"]

    @property
    def needs_cluster(self):
        return self.language != "text" and bool(re.search(r"--ray\b|\bray=", self.text))

    @property
    def makes(self):
        """The files and folders that it leaves for other blocks."""
        if self.language == "text" or self.needs_cluster:
            return set()
        return {self.file, *re.findall(r"--out ([\w./-]+)(?!\S)", self.text)} - {None}

    def names(self, path):
        return bool(re.search(rf"(?<![\w./-]){re.escape(path)}(?![\w.-])", self.text))


def blocks(page):
    """An indented block has no language, like a fence without one."""
    return [
        Block(f"{page}:{token.map[0] + 1}", token.info.strip(), token.content)
        for token in _tokens(page)
        if token.type in ("fence", "code_block")
    ]


def spans(page):
    """The code within its sentences and tables."""
    inner = (child for token in _tokens(page) for child in token.children or ())
    return [token.content for token in inner if token.type == "code_inline"]


def links(page):
    """The targets of its links and pictures."""
    inner = (child for token in _tokens(page) for child in token.children or ())
    return [target for token in inner if (target := token.attrGet("href") or token.attrGet("src"))]


def anchors(page):
    """Those of its headings, as GitHub spells them."""
    pairs = pairwise(_tokens(page))
    titles = [inner.content for token, inner in pairs if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def command_in_heading(text):
    return (heading := _HEADING.match(text)) and heading["command"]


@cache
def _tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text("utf-8"))
