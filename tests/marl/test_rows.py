import numpy as np

from marl.rows import concatenate, merge
from tests.marl.examples import make_rows


def test_selection_reaches_every_column_however_nested():
    rows = make_rows(
        [0, 1, 2],
        terminated=[False, True, False],
        observation={"hand": (np.array([10, 11, 12]),)},
        mask=np.eye(3),
        info=np.array([{"n": 0}, {"n": 1}, {"n": 2}]),
    )
    for some in rows.acting(), rows[::2], rows[np.array([0, 2])]:
        assert (some.seat, len(some), some.state) == ("agent_0", 2, None)
        assert some.observation["hand"][0].tolist() == [10, 12]
        assert some.mask.argmax(axis=1).tolist() == [0, 2]
        assert some.info.tolist() == [{"n": 0}, {"n": 2}]


def test_merged_rows_are_ordered_by_copy_then_episode():
    firsts = make_rows([0, 1], episode=[2, 3], reward=[2, 4])
    finals = make_rows([0, 1], episode=[0, 1], move=9, reward=[1, 3], terminated=True)
    assert concatenate([firsts, finals]).reward.tolist() == [2, 4, 1, 3]
    assert merge([firsts, finals]).reward.tolist() == [1, 2, 3, 4]
