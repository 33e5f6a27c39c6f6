import csv
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import marl_arena
from marl.errors import InputError
from marl_arena.runs import figure, metrics, plots
from marl_arena.runs.checkpoint import write_checkpoint
from marl_arena.runs.episodes import Episodes
from marl_arena.runs.groups import differences
from marl_arena.runs.run import Run
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig
from tests.compatibility.storing import STORED

SPREAD = EnvConfig("mpe/simple_spread-v4", {"N": 2})


def episodes(returns, random_seats=()):
    columns = {seat: np.array([value - 1.0, value + 1.0]) for seat, value in returns.items()}
    return Episodes(0, np.arange(2), np.array([25, 25]), columns, random_seats)


def make_run(path, earned, evaluated=None, last=900, env=SPREAD, lr=0.1, **settings):
    """Each seat earns `earned` in every episode of training, and `evaluated` on average after."""
    env = describe(env)
    players = [{"seats": [seat], "agent": "ppo", "settings": {"lr": lr}} for seat in env.seats]
    (run := Run(Path(path), env, None, {"players": players, **settings})).write_settings()
    steps = range(10, last + 1, 10)
    metrics.append(run.metrics, [(n, s, "return", earned) for n in steps for s in env.seats])
    write_checkpoint(run.checkpoints, [], [], step=last)
    if evaluated is not None:
        run.checkpoint(last).write_evaluation(episodes(dict.fromkeys(env.seats, evaluated)))
    return run


@pytest.fixture(autouse=True)
def _runs(marl):
    """In run a-N, both seats earn N in every episode. The last is the shortest."""
    for name, earned, last in [("a-1", 1, 900), ("a-2", 2, 900), ("a-3", 3, 500), ("b", 7, 900)]:
        make_run(name, earned, last=last)
    Path("a-notes.txt").touch()


@pytest.fixture
def compare(monkeypatch):
    """Without the figure, which takes most of the time."""
    monkeypatch.setattr(figure, "draw", lambda *_: None)
    monkeypatch.setattr(plots, "save", lambda *_: None)
    return lambda seat="*", **groups: marl_arena.compare(groups, seat=seat, progress=False)


def table(path="compare.csv"):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_the_interval_is_over_runs_as_far_as_all_go(marl, tmp_path):
    groups = marl("compare", "a=a-*", "b=b", "--out", "x.png", "--json").json()["groups"]
    assert (groups["a"]["runs"], groups["a"]["steps"]) == (["a-1", "a-2", "a-3"], 500)
    assert groups["a"]["final"] == pytest.approx(
        {"mean": 4, "low": -0.968, "high": 8.968}, abs=1e-3
    )
    assert groups["b"]["final"] == {"mean": 14, "low": None, "high": None}
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")


def test_one_seat_can_be_compared_and_a_name_given_twice(marl, compare):
    result = marl("compare", "a=a-1", "a=a-3", "--seat", "agent_1")
    assert result.out.splitlines()[1].split()[:4] == ["a", "2", "500", "2.00"]


def test_training_and_evaluation_are_both_shown_where_they_disagree(marl):
    for seed, evaluated in enumerate([1, 2, 3, 4, 40]):
        make_run(f"x/seed-{seed}", 10 + seed / 10, evaluated, seed=seed, steps=900)
        make_run(f"y/seed-{seed}", seed / 10, 1.5 + seed, seed=seed, steps=900)
    result = marl("compare", "+$x^$=x", "y=y", "--out", "paper.pdf", "--json")
    found = result.json()
    held_out = found["groups"]["+$x^$"]["evaluation"]
    assert (held_out["values"], held_out["mean"], held_out["iqm"]) == ([2, 4, 6, 8, 80], 20, 6)
    assert held_out["low"] < found["groups"]["y"]["evaluation"]["iqm"] < held_out["high"]
    (improvement,) = found["improvements"]
    assert improvement["training"]["value"] == 1 and improvement["training"]["low"] > 0.5
    assert improvement["evaluation"]["value"] == pytest.approx(11 / 25)
    assert (found["warnings"], result.err) == ([], "")
    assert b"/Type3" not in Path("paper.pdf").read_bytes()

    rows = [
        r for r in table(found["table"]) if (r["group"], r["measure"]) == ("'+$x^$", "evaluation")
    ]
    assert [(r["statistic"], r["of"], float(r["value"])) for r in rows] == [
        ("iqm", "", 6),
        ("mean", "", 20),
        *(("run", f"x/seed-{seed}", value) for seed, value in enumerate(held_out["values"])),
        ("improvement", "y", improvement["evaluation"]["value"]),
    ]
    assert (float(rows[0]["low"]), rows[0]["steps"]) == (held_out["low"], "900")


def test_a_negative_number_stays_a_number_in_the_table(compare):
    compare(c=make_run("c", -1, -2).path)
    assert {row["value"] for row in table()} == {"-2.0", "-4.0"}


def test_the_table_replaces_an_earlier_one_but_no_other_file(compare):
    compare(a="a-1")
    assert compare(b="b").table == "compare.csv"
    assert {row["group"] for row in table()} == {"b"}
    Path("compare.csv").write_text("my,data\n")
    result = compare(a="a-1")
    assert (result.table, Path("compare.csv").read_text()) == (None, "my,data\n")
    assert "the table was not written" in result.warnings[-1]


def test_checkpoints_count_where_all_runs_have_them_each_seat_against_random(compare):
    for name, steps in {"c-1": (100, 200), "c-2": (200, 300)}.items():
        run = make_run(name, 0, env=EnvConfig("classic/rps-v2"))
        for step in steps:
            write_checkpoint(run.checkpoints, [], [], step=step)
            first = episodes({"player_0": 1, "player_1": -1}, ["player_1"])
            second = episodes({"player_0": -3, "player_1": 3}, ["player_0"])
            run.checkpoint(step).write_score(2, [first, second])
    for seat, value in {"player_0": 1, "player_1": 3, "*": 4}.items():
        result = compare(seat, c="c-*")
        assert {s: each.values for s, each in result.groups["c"].checkpoints.items()} == {
            200: [value, value]
        }


@pytest.mark.parametrize(
    ("opponent", "seat", "warning"),
    [
        ("random", "*", "oppose each other"),
        ("random", "player_*", "oppose each other"),
        ("ppo", "player_0", "opponents learn too"),
        ("random", "player_0", None),
    ],
)
def test_returns_that_cannot_rank_opposed_runs_are_warned_of(compare, opponent, seat, warning):
    agents = {"player_0": "ppo", "player_1": opponent}
    players = [{"seats": [name], "agent": agent, "settings": {}} for name, agent in agents.items()]
    make_run("c", 0, 0, env=EnvConfig("classic/rps-v2"), players=players)
    _too_few, *others = compare(seat, c="c").warnings
    assert [warning in text for text in others] == [True] * bool(warning)


def test_a_run_that_has_gone_on_since_its_evaluation_has_none(compare):
    make_run("c-1", 0, 5)
    write_checkpoint(make_run("c-2", 0, 7).checkpoints, [], [], step=1_000)
    result = compare(c="c-*")
    assert result.groups["c"].evaluation.values == [10, None]
    assert any("no closing evaluation of c-2" in text for text in result.warnings)


@pytest.mark.parametrize(
    ("odd", "warning"),
    [
        ({"lr": 0.2}, "unlike settings: lr (0.1 or 0.2)"),
        ({"steps": 800}, "unlike settings: steps (900 or 800)"),
        ({"teams": [["agent_0"], ["agent_1"]]}, "unlike settings: teams"),
        ({"env": EnvConfig(SPREAD.id, {"N": 2, "local_ratio": 0.1})}, "local_ratio=0.1"),
        ({"pipeline": True}, "unlike settings: pipeline (unset or true)"),
        ({"seed": 0}, "repeats the seed 0"),
        ({"last": 500}, "stopped short of their steps: c/seed-4"),
    ],
)
def test_a_run_that_does_not_belong_in_its_group_is_warned_of(compare, odd, warning):
    for seed in range(5):
        usual = {"seed": seed, "steps": 900, "teams": []}
        make_run(f"c/seed-{seed}", 0, 0, **usual | (odd if seed == 4 else {}))
    (text,) = compare(c="c").warnings
    assert warning in text


@pytest.mark.parametrize(
    ("agent", "added", "unlike"),
    [
        ("ppo", {"normalise": True}, ["normalise"]),
        ("ppo", {"normalise": False, "recurrent": None}, []),
        ("dqn", {"normalise": True, "lr": 0.5}, ["agents"]),
    ],
)
def test_a_setting_that_a_released_run_lacks_counts_as_off(agent, added, unlike):
    old, new = (Run.open(STORED / "0.1/pool") for _ in range(2))
    new.settings.update(pipeline=False, grant_state=False)
    new.settings["players"][0]["agent"] = agent
    new.settings["players"][0]["settings"].update(added)
    assert [text.split()[0] for text in differences([old, new])] == unlike


def test_a_run_that_hides_the_seeds_in_its_folder_is_warned_of(compare):
    make_run("c/seed-0", 0, 0)
    make_run("c", 0, 0)
    assert "name 'c/seed-*'" in compare(c="c").warnings[0]


def test_the_figure_has_each_name_whole_and_printable(marl):
    names = [f"ppo-rollout-{rollout}-epochs-10-gru" for rollout in (128, 256)]
    groups = dict(zip([*names, "a\x01\udce9"], ["a-1", "a-2", "a-3"], strict=True))
    marl_arena.compare(groups, out="names.svg", progress=False)
    ElementTree.parse("names.svg")
    assert all(name in Path("names.svg").read_text() for name in names)


@pytest.mark.parametrize(
    ("runs", "warning"), [(2, "too few for an interval"), (4, "too few to rely on the interval")]
)
def test_too_few_runs_are_warned_of(compare, runs, warning):
    result = compare(c=[make_run(f"c-{seed}", seed, seed).path for seed in range(runs)])
    assert [warning in text for text in result.warnings] == [True]
    assert (result.groups["c"].evaluation.low is None) == (runs < 3)


def test_groups_of_unlike_envs_or_with_a_run_in_common_are_warned_of_once(marl, compare):
    make_run("c", 0, env=EnvConfig(SPREAD.id, {"N": 3}))
    result = marl("compare", "a=a-*", "one=./a-1", "c=c", "--json")
    warnings = result.json()["warnings"]
    assert result.err.splitlines() == [f"warning: {text}" for text in warnings]
    assert "unlike envs" in warnings[-2] and "N=3" in warnings[-2]
    assert "not independent" in warnings[-1]


def test_a_released_run_compares_by_its_training_and_says_how_to_get_an_evaluation(compare):
    shutil.copytree(STORED / "0.1/discrete", "old")
    result = compare(old="old", new=make_run("c", 0, 1).path)
    assert result.groups["old"].training.values == [result.groups["old"].final.mean]
    assert result.groups["old"].evaluation is result.improvements[0].evaluation is None
    assert "marl train --resume RUN" in result.warnings[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has format 2"),
        ("agent_1", "agent_9", "damaged: it lacks 'agent_1'"),
        ("25,", "", "damaged: it needs a length"),
        ("25,", "1e99,", "damaged"),
        ("2.0", "NaN", "damaged: a return is not a finite number"),
        ("2.0", "null", "damaged: a return is not a finite number"),
    ],
)
def test_an_evaluation_that_cannot_be_read_is_named(compare, old, new, message):
    path = make_run("c", 0, 1).checkpoints / "900/evaluation.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"evaluation\.json .*{message}"):
        compare(c="c")
