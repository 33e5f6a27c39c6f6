import re

from tests.compatibility.surface import PROMISED, facts

THEN, NOW = set(PROMISED.read_text().splitlines()), set(facts())


def test_all_that_was_promised_is_still_there():
    assert "marl_arena.train(steps) is optional" in THEN
    assert not THEN - NOW


def test_no_promised_function_needs_a_further_argument():
    added = [found for fact in NOW - THEN if (found := re.fullmatch(r"(.+)\(\w+\)", fact))]
    assert not [new[0] for new in added if new[1] in THEN and f"{new[0]} is optional" not in NOW]
