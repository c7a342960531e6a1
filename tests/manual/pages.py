"""The manual's pages, as a Markdown parser reads them."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*/*.md"))
INDEXES = sorted(
    index for part in ("examples", "benchmarks") for at in ("", "*/") for index in ROOT.glob(f"{part}/{at}README.md")
)
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *ROOT.glob("docs/*.md"),
    *MANUAL,
    *INDEXES,
]


def name(page):
    return str(page.relative_to(ROOT))


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def spans(page):
    return [child for token in tokens(page) for child in token.children or []]


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def commands(block):
    """The words of each command in a shell block, without the variables that are set before it."""
    lines = block.content.replace("\\\n", " ").splitlines()
    if block.info == "console":
        lines = [line[2:] for line in lines if line.startswith("$ ")]
    return [words for line in lines if (words := shlex.split(re.sub(r"^([A-Z_]+=\S+ +)+", "", line), comments=True))]


def code_in(page):
    return [span.content for span in spans(page) if span.type == "code_inline"]
