import json
from pathlib import Path

from marl.learners import ALGORITHMS

MANUAL = Path(__file__).parents[3] / "docs" / "learners.md"
BOUNDS = {"gt": ">", "ge": "≥", "le": "≤"}


def table(algorithm):
    lines = ["| setting | default | range | meaning |", "| --- | --- | --- | --- |"]
    for name, field in ALGORITHMS[algorithm].settings.model_fields.items():
        default = "None" if field.default is None else json.dumps(field.default).strip('"')
        limits = [
            f"{sign} {getattr(rule, key)}"
            for rule in field.metadata
            for key, sign in BOUNDS.items()
            if hasattr(rule, key)
        ]
        lines.append(f"| `{name}` | `{default}` | {', '.join(limits)} | {field.description} |")
    return "\n".join(lines)


def test_the_manual_lists_the_settings_as_they_are_declared(algorithm):
    expected = table(algorithm)
    assert f"\n\n{expected}\n\n" in MANUAL.read_text("utf-8"), f"{MANUAL} needs:\n{expected}"
