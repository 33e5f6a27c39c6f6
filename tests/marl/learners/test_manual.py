import json
from pathlib import Path

from marl.learners import ALGORITHMS
from marl.learners.settings.base import Settings

DOCS = Path(__file__).parents[3] / "docs"
BOUNDS = {"gt": ">", "ge": "≥", "le": "≤"}


def table(fields):
    lines = ["| setting | default | range | meaning |", "| --- | --- | --- | --- |"]
    for name, field in fields.items():
        default = "None" if field.default is None else json.dumps(field.default).strip('"')
        limits = [
            f"{sign} {getattr(rule, key)}"
            for rule in field.metadata
            for key, sign in BOUNDS.items()
            if hasattr(rule, key)
        ]
        lines.append(f"| `{name}` | `{default}` | {', '.join(limits)} | {field.description} |")
    return "\n".join(lines)


def test_the_manual_lists_the_common_settings_as_they_are_declared():
    expected = table(Settings.model_fields)
    assert f"\n\n{expected}\n" in (DOCS / "learners.md").read_text("utf-8"), expected


def test_the_manual_lists_how_an_algorithms_settings_differ_from_its_parents(algorithm):
    """The parent is the algorithm whose settings it extends, or else the common settings."""
    settings = ALGORITHMS[algorithm].settings
    documented = {Settings, *(other.settings for other in ALGORITHMS.values())}
    parent = next(kind for kind in settings.__mro__[1:] if kind in documented).model_fields
    own = {
        name: field
        for name, field in settings.model_fields.items()
        if name not in parent or field.default != parent[name].default
    }
    manual = "".join(page.read_text("utf-8") for page in (DOCS / "learners").glob("*.md"))
    assert f"\n\n{table(own)}\n" in manual, table(own)
