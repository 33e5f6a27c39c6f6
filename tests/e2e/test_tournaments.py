"""`marl tournament`, with real processes and sockets."""

import csv
import json
import shlex
import signal
import sqlite3
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy import stats

import marl_arena
from marl import ArenaError
from marl.agent import RandomAgent
from tests.e2e import entrants
from tests.e2e.commands import BOTS, COUNTER, ROOT, Command, wait_until

TICTACTOE = "classic/tictactoe-v3"
SPEAKER = "mpe/simple_speaker_listener-v4"
TOYS = ROOT / "tests/server/tournaments/toys.py"
PATIENT = ("--move-time", 100)
FUNCTIONS = {"low": entrants.lowest, "high": entrants.highest}


@pytest.fixture(autouse=True)
def _nothing_is_left_running(marl, monkeypatch, tmp_path):
    monkeypatch.setenv("SIGNS", str(tmp_path))
    before = psutil.Process().children(recursive=True)
    yield
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def bots(*names):
    return [f"{name}={entrants.__file__}:{name}" for name in names]


def stored(path):
    """The seed, actions and returns of each game, by its entrants and block."""
    with closing(sqlite3.connect(path)) as store:
        rows = store.execute("SELECT seats, block, record FROM games WHERE NOT replaced").fetchall()
    games = {(*json.loads(seats).values(), block): json.loads(text) for seats, block, text in rows}
    assert len(games) == len(rows)
    return {key: (game["seed"], game["actions"], game["returns"]) for key, game in games.items()}


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def by_name(result):
    return {standing["name"]: standing for standing in result["standings"]}


def test_random_play_has_the_exact_odds_and_the_perfect_bot_never_loses(marl):
    players = ("a=random", "b=random", f"perfect={ROOT}/examples/bots/tictactoe_perfect.py")
    options = ("--blocks", 2000, "--move-time", 0, "--copies", 500, "--seed", 1, "--json")
    result = marl("tournament", TICTACTOE, *players, *options, "--out", "cup").json()
    games = stored("cup/tournament.sqlite")
    first = [returns["player_1"] for key, (*_, returns) in games.items() if "perfect" not in key]
    odds = np.array([737 / 1260, 8 / 63, 121 / 420])
    assert stats.chisquare([first.count(r) for r in (1, 0, -1)], 4000 * odds).pvalue > 0.01
    best, *rest = result["standings"]
    assert (best["name"], best["games"], best["losses"]) == ("perfect", 8000, 0)
    assert all(other["high"] < best["low"] for other in rest)


def test_each_fault_is_charged_to_its_entrant_and_changes_no_other_game(marl):
    honest, faulty = ("lowest", "highest"), ("sleeps", "raises", "exits", "cheats", "floods")
    options = ("--blocks", 1, "--opening-moves", 1, "--seed", 3, "--move-time", 4)
    result = marl("tournament", TICTACTOE, *bots(*honest, *faulty), *options, "--out", "cup")
    assert result.status == 0, result.err
    charged = [
        (game[f"{seat}.entrant"], game[f"{seat}.fault"])
        for game in table("cup/games.csv")
        for seat in ("player_1", "player_2")
        if game[f"{seat}.fault"]
    ]
    once = [("exits", "crashed"), ("raises", "crashed"), ("sleeps", "late")]
    assert sorted(charged) == [("cheats", "illegal")] * 12 + once
    assert "RuntimeError: my own mistake" in Path("cup/logs/raises.log").read_text()
    assert Path("cup/logs/floods.log").stat().st_size <= 4 << 20

    alone = {"lowest": entrants.lowest, "highest": entrants.highest}
    marl_arena.tournament(TICTACTOE, alone, blocks=1, opening_moves=1, seed=3, out="alone")
    assert stored("alone/tournament.sqlite").items() < stored("cup/tournament.sqlite").items()


def test_a_leduc_bot_gains_nothing_by_remembering_deals(marl):
    options = ("--blocks", 500, "--move-time", 0, "--copies", 25, "--seed", 1, "--out", "cup")
    marl("tournament", "classic/leduc_holdem-v4", *bots("Remembers", "calls"), *options)
    games = stored("cup/tournament.sqlite")
    second = [game for (_, name, _), game in games.items() if name == "Remembers"]
    raised = [ret["player_1"] for _, steps, ret in second if {"player_1": entrants.RAISE} in steps]
    assert len(raised) > 100
    assert stats.ttest_1samp(raised, 0, alternative="greater").pvalue > 0.01


def unbroken_games(folder, lowest):
    """`lowest` is the name of the entrant that plays the lowest move."""
    players = {lowest: entrants.lowest, "highest": entrants.highest}
    marl_arena.tournament(TICTACTOE, players, blocks=30, opening_moves=2, seed=5, out=folder)
    return stored(folder / "tournament.sqlite")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return unbroken_games(tmp_path_factory.mktemp("unbroken"), "stalls")


@pytest.mark.parametrize(
    ("number", "shared"), [(signal.SIGKILL, False), (signal.SIGINT, False), (signal.SIGKILL, True)]
)
def test_a_resumed_tournament_has_the_games_of_an_unbroken_one(marl, unbroken, number, shared):
    with ExitStack() as stack:
        where = ()
        if shared:
            server = stack.enter_context(Command("serve", "--listen", "127.0.0.1:0", "--data", "d"))
            stack.callback(server.stop, signal.SIGTERM)
            where = ("--server", server.stdout.readline().split()[-1])
        options = ("--blocks", 30, "--opening-moves", 2, "--seed", 5, "--out", "cup", *PATIENT)
        with Command("tournament", TICTACTOE, *bots("stalls", "highest"), *options, *where) as cup:
            wait_until(Path("sleeps").exists)
            result = cup.stop(number)
        (store,) = Path("d" if shared else "cup").glob("*.sqlite")
        assert 0 < len(stored(store)) < len(unbroken)
        if number == signal.SIGINT:
            assert (result.status, "Traceback" in result.err) == (130, False)
            assert "marl tournament --resume cup" in result.err
            assert len(table("cup/games.csv")) == len(stored(store))
        assert marl("tournament", "--resume", "cup", *where).status == 0
        assert stored(store) == unbroken


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Its seats have unlike spaces and different agents."""
    folder = tmp_path_factory.mktemp("runs") / "duo"
    seats, kw = {"speaker_0": "ppo", "listener_0": "random"}, {"max_cycles": 3}
    marl_arena.train(SPEAKER, seat=seats, kw=kw, steps=48, out=folder, progress=False)
    return folder


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["a=random", "a=random"], "'a' is given twice"),
        (["a=random", "b=missing.py"], "missing.py"),
        (["a=random"], "at least two entrants"),
        (["a=random", "b={run}"], "entrant 'b'"),
        (["a=random", "b=ppo"], "has learnt nothing"),
        (["a=random", "\udcff=random"], "cannot name an entrant"),
    ],
)
def test_a_wrong_entry_is_named_before_any_game(marl, run, words, cause):
    result = marl("tournament", TICTACTOE, *(w.format(run=run) for w in words), "--out", "cup")
    assert (result.status, "Traceback" in result.err) == (2, False)
    assert cause in result.err
    assert not Path("cup").exists()


def test_weights_that_do_not_fit_are_named_before_any_game(marl, run):
    env = (SPEAKER, "--kw", "continuous_actions=true")
    result = marl("tournament", *env, "a=random", f"b={run}", "--out", "cup")
    assert (result.status, Path("cup").exists()) == (2, False)
    assert "entrant 'b': the weights" in result.err


def test_names_stay_text_in_the_report_the_tables_and_the_logs(marl, tmp_path):
    names = ("<b>x</b>", "../x", "+1+1")
    players = [f"{name}={BOTS}:Constant" for name in names]
    result = marl("tournament", f"{TOYS}:Bids", *players, "--blocks", 1, *PATIENT, "--out", "a/cup")
    assert all(name in result.out for name in names)
    page = Path("a/cup/report.html").read_text()
    assert "<b>x" not in page and "&lt;b&gt;x&lt;/b&gt;" in page
    cells = {"<b>x</b>", "../x", "'+1+1"}
    assert {row["name"] for row in table("a/cup/standings.csv")} == cells
    assert {row["bidder_0.entrant"] for row in table("a/cup/games.csv")} == cells
    assert [log.parent for log in tmp_path.rglob("*.log")] == [tmp_path / "a/cup/logs"] * 3


def test_a_remote_entrant_that_never_comes_forfeits():
    result = marl_arena.tournament(TICTACTOE, {**FUNCTIONS, "away": "remote"}, blocks=1, wait=0)
    assert {s.name: s.forfeits for s in result.standings} == {"low": 0, "high": 0, "away": 4}


def test_a_program_that_never_joins_is_given_up(marl):
    stuck = f"cmd:{shlex.quote(sys.executable)} -c 'import time; time.sleep(600)'"
    players = {"quits": "cmd:true", "stuck": stuck}
    result = marl_arena.tournament(TICTACTOE, players, blocks=1, startup_time=0.2, out="cup")
    assert [standing.forfeits for standing in result.standings] == [2, 2]
    assert "did not join in 0.2 s, 3 times running" in Path("cup/games.csv").read_text()


def test_functions_are_given_again_to_add_a_late_entrant_and_keep_their_games():
    marl_arena.tournament(TICTACTOE, FUNCTIONS, blocks=2, out="cup")
    before = table("cup/games.csv")
    with pytest.raises(ArenaError, match="Resume from Python, and give it again"):
        marl_arena.tournament(resume="cup", entrants={"late": RandomAgent})
    result = marl_arena.tournament(resume="cup", entrants={**FUNCTIONS, "late": RandomAgent})
    assert (result.games, table("cup/games.csv")[:4]) == (12, before)
    assert any("--opening-moves" in warning for warning in result.warnings)


def test_a_function_that_raises_forfeits_and_has_a_log():
    players = {"low": entrants.lowest, "raises": entrants.raises}
    result = marl_arena.tournament(TICTACTOE, players, blocks=2, out="cup")
    assert {s.name: s.forfeits for s in result.standings} == {"low": 0, "raises": 1}
    assert "my own mistake" in Path("cup/logs/raises.log").read_text()


def test_roles_are_ranked_apart_and_an_entrant_may_enter_one():
    players = dict.fromkeys(("hunter", "prey", "both"), RandomAgent)
    only, kw = {"hunter": "adversary_*", "prey": "agent_0"}, {"max_cycles": 3}
    result = marl_arena.tournament("mpe/simple_tag-v4", players, only=only, kw=kw, blocks=2)
    sides = {}
    for standing in result.standings:
        sides.setdefault(standing.role, set()).add(standing.name)
    assert (result.format, list(sides.values())) == (
        "roles",
        [{"hunter", "both"}, {"prey", "both"}],
    )


def test_unknown_sides_need_a_format_and_a_sequential_test_gives_its_verdict(marl):
    env = (f"{TOYS}:Bids", "--kw", "seats=2", "--kw", "known=false")
    words = ("tournament", *env, "bold=random", f"meek={BOTS}:Constant", "--seed", 0, *PATIENT)
    assert "Give --format" in marl(*words).err
    result = marl(*words, "--format", "duel", "--sprt", "0,100")
    assert "the sequential test accepts H1" in result.out


def test_a_run_plays_all_its_seats_through_a_whole_tournament_as_a_remote_entrant(marl, run):
    options = ("--kw", "max_cycles=3", "--blocks", 2, "--out", "cup", *PATIENT, "--json")
    with Command(
        "tournament", SPEAKER, "near=random", "far=remote", *options, "--replays", 0
    ) as cup:
        wait_until(Path("cup/tickets.csv").exists)
        (invitation,) = table("cup/tickets.csv")
        joined = marl("agent", run, *shlex.split(invitation["command"])[3:])
        assert joined.status == 0, joined.err
        result = cup.result().json()
    assert (result["format"], result["games"]) == ("coop", 8)
    assert [standing["forfeits"] for standing in result["standings"]] == [0, 0]


def test_every_checkpoint_of_a_run_can_be_entered(marl):
    tally = ("--seat", f"*={BOTS}:Tally", "--set", "peak=40", "--copies", 1)
    marl("train", COUNTER, *tally, "--steps", 60, "--checkpoint-every", 30, "--out", "run")
    options = ("--trust", "--blocks", 1, "--out", "cup", *PATIENT, "--json")
    result = marl("tournament", COUNTER, "me=run@all", *options).json()
    returns = {name: standing["mean_return"] for name, standing in by_name(result).items()}
    assert returns == {"me@30": 0, "me@60": 6}
