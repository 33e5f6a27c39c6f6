"""What `train`, `eval`, `tournament` and `check` make of envs with odd habits."""

import json

import pytest

import marl_arena
from marl import InputError
from marl_arena.console import significant
from marl_arena.training import evaluator
from tests.e2e.commands import QUICK, ROOT, run

pytestmark = pytest.mark.usefixtures("forked")

ODD = f"{ROOT}/tests/odd_envs.py"
RANDOM = ("--seat", "*=random")


def warned(result):
    """The warnings in `--json`, each of which must also be on standard error, once."""
    warnings = result.json()["warnings"]
    printed = [line for line in result.err.splitlines() if line.startswith("warning:")]
    assert printed == [f"warning: {text}" for text in warnings]
    return warnings


def train(name, folder, **options):
    options = {"algo": "ppo", "steps": 64, "eval_episodes": 0, "progress": False} | options
    settings = {"rollout": 32, "horizon": 1, "hidden": [8]}
    return marl_arena.train(f"{ODD}:{name}", out=folder, set=settings, **options)


def test_train_warns_once_however_many_workers_and_evaluations_see_it(tmp_path):
    flags = ("--algo", "dqn", *QUICK, "--steps", 300, "--workers", 2, "--eval-episodes", 7)
    result = run(
        "train", f"{ODD}:Odd", "--kw", "value=fraction", *flags, "--out", tmp_path, "--json"
    )
    (warning,) = warned(result)
    assert "episode 0: agent_0's observation[1] is 0.25" in warning
    assert result.json()["evaluation"]["episodes"] == 7
    assert "7/7 episodes" in result.err


def test_a_learner_that_meets_a_nan_names_the_observation(tmp_path):
    result = run("train", f"{ODD}:Odd", "--kw", "value=nan", "--algo", "ppo", "--out", tmp_path)
    warning, error = result.err.splitlines()[-2:]
    assert result.status == 1
    assert warning.endswith("episode 0: agent_0's observation[1] is NaN")
    assert error.startswith("error: ppo in agent_0: the observation[1] is NaN")


def test_eval_and_tournament_say_when_copies_are_not_independent(tmp_path):
    env = (f"{ODD}:normalised", "--kw", "wrapper=observation", "--json")
    (warning,) = warned(run("eval", *env, *RANDOM))
    assert "NormalizeObservation keeps running statistics" in warning
    entrants = ("a=random", "b=random", "--blocks", 2)
    assert warning in warned(run("tournament", *env, *entrants, "--out", tmp_path))


def test_max_episode_steps_holds_for_a_run_through_resume_and_eval(tmp_path):
    trained = train("Short", tmp_path, kw={"length": None}, max_episode_steps=2, eval_episodes=3)
    assert (trained.evaluation.episodes, trained.evaluation.total.mean) == (3, 2)
    resumed = marl_arena.train(resume=tmp_path, steps=192, trust=True, progress=False)
    assert (resumed.episodes, resumed.evaluation.episodes, resumed.warnings) == (96, 3, [])
    for limit, paid in ((None, 2), (6, 6)):
        scored = marl_arena.evaluate(tmp_path, max_episode_steps=limit, trust=True, progress=False)
        assert scored.total.mean == paid


def test_max_episode_steps_cuts_a_tournaments_games(tmp_path):
    entrants = dict.fromkeys("xy", lambda observation, mask: 0)
    result = marl_arena.tournament(
        f"{ODD}:Wages", entrants, kw={"rounds": 0}, max_episode_steps=4, blocks=1, out=tmp_path
    )
    assert [standing.mean_return for standing in result.standings] == [3, 3]


def test_the_closing_evaluation_cuts_off_endless_episodes_and_plays_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "ENDLESS_STEPS", 50)
    trained = train("Short", tmp_path, kw={"length": None}, eval_episodes=100)
    assert (trained.evaluation.episodes, trained.evaluation.total.mean) == (16, 51)
    (warning,) = trained.warnings
    assert "16 of 16 evaluation episodes were cut off at 51 steps" in warning
    assert "--max-episode-steps" in warning


def test_the_closing_evaluation_waits_for_episodes_as_long_as_trainings(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluator, "ENDLESS_STEPS", 50)
    trained = train("Short", tmp_path, kw={"length": 70}, copies=1, steps=80, eval_episodes=20)
    assert (trained.evaluation.episodes, trained.evaluation.total.mean) == (20, 70)
    assert trained.warnings == []


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("Short", {"steps": 8, "copies": 4}, "no update was made by ppo in agent_0"),
        ("Barren", {}, "every reward was 0"),
        ("Bystander", {}, "b never acted"),
    ],
)
def test_a_run_that_cannot_have_learnt_says_why(name, options, reason, tmp_path):
    trained = train(name, tmp_path, **options)
    (warning,) = trained.warnings
    assert warning.startswith(reason)
    assert trained.evaluation is None


@pytest.mark.parametrize(
    ("zero", "one", "single", "wins"),
    [
        ([0.1, 0.2, 0.3], [0.3, 0.2, 0.1], False, 0),
        ([0.1, 0.2, -0.3], [0, 0, 0], False, 0),
        ([1e6 + 0.1, -1e6], [0.1, 0], False, 0),
        ([0.1, 0.2], [0.3, 0], True, 0),
        ([0.1 + 0.2 - 0.3], [0.3 - 0.2 - 0.1], False, 0),
        ([9.99999999999998], [9.999999999999996], False, 0),
        ([5e7, 0], [5e7, 1], False, 2),
        ([1e15, 0], [1e15, 1], False, 2),
        ([1e-12, 0], [2e-12, 0], False, 2),
        ([0.3, 0], [0.3, 1e-12], False, 2),
    ],
)
def test_a_tie_allows_for_rounding_and_no_more(zero, one, single, wins, tmp_path):
    entrants = {"zero": lambda observation, mask: 0, "one": lambda observation, mask: 1}
    kw = {"zero": zero, "one": one, "single": single}
    result = marl_arena.tournament(f"{ODD}:Payslips", entrants, kw=kw, blocks=1, out=tmp_path)
    one = next(standing for standing in result.standings if standing.name == "one")
    assert (one.wins, one.draws) == (wins, 2 - wins)


@pytest.mark.parametrize(
    ("value", "shown"),
    [(0, "0.00"), (-14.456, "-14.46"), (0.5, "0.50"), (3.14e-5, "3.14e-05"), (-2e36, "-2e+36")],
)
def test_numbers_keep_their_significant_digits(value, shown):
    assert significant(value) == shown


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"episodes": 10**12}, "episodes must be a whole number from 1 to 100,000,000"),
        ({"max_episode_steps": 0}, "max_episode_steps must be a whole number from 1"),
    ],
)
def test_a_number_out_of_range_is_refused(options, error):
    with pytest.raises(InputError, match=error):
        marl_arena.evaluate("CartPole-v1", seat={"*": "random"}, **options)


def test_a_run_that_was_trained_without_action_masks_goes_on_without_them(tmp_path):
    source = (
        "from tests.odd_envs import Short\n"
        "class Env(Short):\n"
        "    def pay(self, action): return float(action)\n"
    )
    (file := tmp_path / "env.py").write_text(source)
    (bot := tmp_path / "bot.py").write_text("def act(observation, mask): return 1")
    options = {"trust": True, "progress": False}
    folder = tmp_path / "run"
    marl_arena.train(f"{file}:Env", seat={"*": bot}, steps=64, eval_episodes=2, out=folder)
    file.write_text(f"{source}    def action_masks(self): return [True, False]\n")
    resumed = marl_arena.train(resume=folder, steps=128, **options)
    evaluated = marl_arena.evaluate(folder, **options)
    assert resumed.evaluation.total.mean == evaluated.total.mean == 3
    assert "action_masks() is not used" in evaluated.warnings[0]


def test_taxis_mask_is_only_advice(tmp_path):
    (bot := tmp_path / "bot.py").write_text("def act(observation, mask):\n    return 5\n")
    dropping = marl_arena.evaluate("Taxi-v4", seat={"*": bot}, episodes=2, progress=False)
    assert dropping.total.mean == -10 * 200
    at_random = marl_arena.evaluate("Taxi-v4", seat={"*": "random"}, episodes=16, progress=False)
    assert at_random.total.mean < -600  # Within the mask, each of its 200 steps costs only 1.


def test_a_huge_count_is_refused_before_the_env_is_built():
    with pytest.raises(InputError, match="N=100,000 is over the limit env_count=10000"):
        marl_arena.evaluate("mpe/simple_spread-v4", seat={"*": "random"}, kw={"N": 100_000})


def test_teammates_that_want_unlike_tables_are_refused_before_any_starts(tmp_path):
    seats, out = {"agent_0": "dqn", "*": "a2c"}, tmp_path / "run"
    with pytest.raises(InputError, match="agent_0 and agent_1 share a table, but one wants"):
        marl_arena.train("mpe/simple_spread-v4", seat=seats, set={"replay": True}, out=out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "kw", "finding", "words"),
    [
        ("Odd", "value=fraction", "fail observations", "loses that value"),
        ("the_one", None, "note copies", "the same instance"),
        ("Dice", "source=numpy", "note copies", "the global generator numpy.random"),
        ("Communal", None, "fail copies", "differs while another copy is in play"),
        ("normalised", "wrapper=reward", "fail copies", "not saved with a run"),
        ("Wages", "habit=stale", "fail rewards", "by last()"),
        ("Wages", "habit=last alone", "note rewards", "by last()"),
        ("Barren", None, "note rewards", "every reward was 0"),
        ("Bystander", None, "note seats", "b never acted"),
        ("Idler", None, "note endings", "--max-episode-steps"),
        ("Meter", None, "note scale", "5.01e+04"),
        ("Thrust", "bound=1e30", "note bounds", "count as unbounded"),
        ("Misfit", None, "note masks", "action_masks() is not used"),
    ],
)
def test_check_names_each_habit(name, kw, finding, words):
    result = run("check", f"{ODD}:{name}", *("--kw", kw) * bool(kw), "--max-steps", 50, "--json")
    rules = json.loads(result.out)["rules"]
    assert words in {f"{rule['status']} {rule['rule']}": rule["detail"] for rule in rules}[finding]
