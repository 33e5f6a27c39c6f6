from tests.compatibility.surface import PROMISED, facts


def test_all_that_was_promised_is_still_there():
    promised = set(PROMISED.read_text().splitlines())
    assert "marl_arena.train(steps): keyword, optional" in promised
    assert not promised - set(facts())
