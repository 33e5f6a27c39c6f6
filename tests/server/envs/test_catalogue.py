"""Listing and describing envs, and refusing what cannot be hosted."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.spaces import Box, Discrete

from marl.errors import ArenaError, InputError, NotFoundError
from marl_server.envs import facts, registry
from marl_server.envs.catalogue import describe, list_envs
from marl_server.envs.interface import EnvConfig
from tests.server.envs.playing import hosted, schedule, skip_if_no_wheel, toy
from tests.toy_envs import Counter

LISTED = {id: (entry.api, entry.needs) for id, entry in registry.all_entries().items()}
MULTI_AGENT = [
    id
    for id, (api, needs) in LISTED.items()
    if api != "gymnasium" and not needs and not id.startswith("atari/")  # A ROM loads slowly.
]


def test_the_parallel_form_is_listed_where_there_is_one():
    assert LISTED["mpe/simple_spread-v4"] == LISTED["classic/rps-v2"] == ("parallel", "")
    assert LISTED["classic/chess-v6"] == ("aec", "")
    assert LISTED["CartPole-v1"] == ("gymnasium", "")


def test_ids_that_load_modules_or_are_retired_are_left_out():
    assert not LISTED.keys() & {"GymV21Environment-v0", "GymV26Environment-v0", "Hopper-v2"}


def test_the_operators_envs_are_listed_even_if_one_is_broken():
    names = {"turns": "Turns", "pole": "Counter", "bad": "broken"}
    listed = list_envs({id: f"tests.toy_envs:{name}" for id, name in names.items()})
    assert {("turns", "aec", ""), ("pole", "gymnasium", "")} < set(listed)
    assert [id for id, _, needs in listed if id in names and needs] == ["bad"]


def test_a_missing_extra_is_listed_and_named(monkeypatch, request):
    monkeypatch.setattr(facts, "find_spec", lambda module: module not in ("rlcard", "Box2D"))
    registry.upstream_entries.cache_clear()
    request.addfinalizer(registry.upstream_entries.cache_clear)
    needs = {id: needs for id, _, needs in list_envs({})}
    assert (needs["LunarLander-v3"], needs["classic/tictactoe-v3"]) == ("gymnasium[box2d]", "")
    with pytest.raises(InputError, match="needs the classic extra"):
        describe(EnvConfig("classic/leduc_holdem-v4"))


@pytest.mark.parametrize("id", MULTI_AGENT)
def test_every_seat_has_one_known_side_and_one_role(id):
    env = describe(EnvConfig(id))
    assert env.sides_known
    for groups in (env.sides, env.roles):
        assert sorted(name for group in groups for name in group) == sorted(env.seats)
    assert pickle.loads(pickle.dumps(env)) == env


@pytest.mark.parametrize(
    ("id", "kwargs", "roles", "sides"),
    [
        ("classic/chess-v6", {}, [2], [1, 1]),
        ("classic/go-v6", {}, [1, 1], [1, 1]),
        ("classic/hanabi-v5", {"players": 3}, [3], [3]),
        ("classic/texas_holdem-v4", {"num_players": 3}, [3], [1, 1, 1]),
        ("butterfly/cooperative_pong-v6", {}, [1, 1], [2]),
        ("mpe/simple_speaker_listener-v4", {}, [1, 1], [2]),
        ("mpe/simple_crypto-v3", {}, [1, 1, 1], [1, 2]),
        ("mpe/simple_tag-v4", {"num_good": 2, "num_adversaries": 4}, [4, 2], [4, 2]),
        ("mpe/simple_world_comm-v3", {}, [1, 3, 2], [4, 2]),
    ],
)
def test_roles_and_sides_have_these_sizes(id, kwargs, roles, sides):
    env = describe(EnvConfig(id, kwargs))
    assert ([len(role) for role in env.roles], [len(side) for side in env.sides]) == (roles, sides)


def test_only_an_env_that_is_known_to_be_open_hides_nothing():
    recipes = [EnvConfig("classic/go-v6"), EnvConfig("classic/leduc_holdem-v4"), toy("Turns")]
    assert [describe(config).hides_information for config in recipes] == [False, True, True]


def test_spaces_are_upstreams_own():
    env = describe(EnvConfig("mpe/simple_spread-v4", {"continuous_actions": True}))
    assert env.seats["agent_0"].action_space == Box(0, 1, (5,))
    assert env.state_space.shape == (54,)
    assert describe(EnvConfig("classic/chess-v6")).state_space is None


def test_a_description_holds_no_class_of_the_envs(monkeypatch):
    class Fancy(Discrete):
        pass

    monkeypatch.setattr(Counter, "action_space", Fancy(3))
    env = pickle.loads(pickle.dumps(describe(toy("Counter"))))
    assert type(env.seats["agent_0"].action_space) is Discrete


def test_a_descriptions_arguments_include_the_quirks_and_can_be_given_again():
    env = describe(EnvConfig("butterfly/cooperative_pong-v6", {"max_cycles": 5}))
    assert env.kwargs == {"max_cycles": 5, "render_mode": "rgb_array"}
    assert describe(EnvConfig(env.id, env.kwargs)) == env


def test_a_users_env_declares_its_sides_or_has_none_known():
    declared, silent = describe(toy("Relay")), describe(toy("Turns"))
    assert (declared.sides, declared.sides_known) == ((("0", "2"), ("1", "3")), True)
    assert (silent.sides, silent.sides_known) == ((("a",), ("b",), ("c",)), False)


@pytest.mark.parametrize(
    ("id", "meant"),
    [
        ("mpe/simple_sprad-v4", "mpe/simple_spread-v4"),
        ("mpe/simple_spread-v3", "mpe/simple_spread-v4"),
        ("simple_spread_v4", "mpe/simple_spread-v4"),
        ("go", "classic/go-v6"),
        ("cartpole", "CartPole-v1"),
        ("phys2d/CartPole", "phys2d/CartPole-v1"),
        ("Hopper-v2", "Hopper-v5"),
        ("tooy", "toy"),
    ],
)
def test_an_unknown_id_names_the_near_miss(id, meant):
    with pytest.raises(NotFoundError) as caught:
        describe(EnvConfig(id, factories=toy("Counter").factories))
    assert str(caught.value) == f"no env {id!r}. Did you mean {meant!r}?"


def test_a_module_in_an_id_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(NotFoundError, match="--env"):
        describe(EnvConfig("planted:CartPole-v1"))
    assert "planted" not in sys.modules


@pytest.mark.parametrize("id", [*MULTI_AGENT, "CartPole-v1"])
def test_an_unknown_argument_names_the_near_miss(id):
    with pytest.raises(NotFoundError, match=r"'rendr_mode'\. Did you mean 'render_mode'"):
        describe(EnvConfig(id, {"rendr_mode": "ansi"}))


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        (EnvConfig("mpe/simple_spread-v4", {"n": 2}), "Did you mean 'N'?"),
        (EnvConfig("CartPole-v1", {"max_steps": 2}), "Did you mean 'max_episode_steps'?"),
        (
            EnvConfig("classic/chess-v6", {"max_cycles": 2}),
            "Choose from: render_mode, screen_height.",
        ),
        (
            EnvConfig("classic/chess-v6", {"max_cycle": 2}),
            "Choose from: render_mode, screen_height.",
        ),
        (toy("forwarding", lenght=2), "Did you mean 'length'?"),
        (toy("forwarding", seed_ofset=2), "Did you mean 'seed_offset'?"),
        (toy("Counter", lenght=2), "Did you mean 'length'?"),
    ],
)
def test_arguments_are_suggested_from_behind_wrappers(config, advice):
    with pytest.raises(NotFoundError) as caught:
        describe(config)
    assert str(caught.value).endswith(advice)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (EnvConfig("mpe/simple_spread-v4", {"N": 3.0}), "refuses N=3.0"),
        (EnvConfig("mpe/simple_spread-v4", {"local_ratio": 2}), "between 0 and 1"),
        (EnvConfig("mpe/simple_spread-v4", {"max_cycles": "long"}), "refuses max_cycles='long'"),
        (EnvConfig("FrozenLake-v1", {"map_name": "5x5"}), "refuses map_name='5x5'"),
        (EnvConfig("CartPole-v1", {"render_mode": "human"}), "no screen"),
        (EnvConfig("butterfly/pistonball-v6", {"render_mode": None}), "render_mode='rgb_array'"),
        (
            EnvConfig("butterfly/knights_archers_zombies-v11", {"obs_method": "vector-sequence"}),
            "in archer_0's observation, a Sequence space cannot be hosted",
        ),
        (toy("Unhostable"), "in agent_0's observation, a Sequence space (at /cards)"),
        (toy("Counter", length=0), "length must be at least 1"),
        (toy("Relay", sides=[[0, 1, 2, 4]]), "names '4', which is no agent"),
        (toy("Relay", sides=[[0, 1], [2]]), "must put '3' on exactly one side"),
        (toy("Relay", sides=[0, 1]), "must be lists of agents"),
        (toy("SPACES"), "Name a function or a class"),
        (toy("Countr"), "Did you mean 'Counter'?"),
        (EnvConfig("toy", factories={"toy": "builtins:dict"}), "its factory returned a dict"),
    ],
)
def test_wrong_input_is_refused_with_the_reason(config, complaint):
    with pytest.raises(InputError) as caught:
        describe(config)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    "kwargs",
    [
        {"auto_rom_install_path": "roms"},
        {"xml_file": "ant.xml"},
        {"env_id": "Other-v0"},
        {"level": "/maps/small"},
        {"level": "../small"},
        {"levels": [{"first": "maps/small.txt"}]},
        {"opponent": "package.module:Bot"},
    ],
)
def test_a_client_may_not_name_a_path_or_a_module(kwargs):
    with pytest.raises(InputError, match="names a path or a module"):
        describe(toy("Counter", **kwargs))


@pytest.mark.parametrize("value", ["8/8/4k3/8 w - - 0 1", "16:9", "1/2.5", "rgb_array"])
def test_ordinary_text_is_not_taken_for_a_path(value):
    assert describe(toy("Faulty", fault=value)).kwargs == {"fault": value}


def test_a_factory_that_raises_shows_its_own_traceback(tmp_path):
    (tmp_path / "mine.py").write_text("import no_such_module\n")
    on_import = EnvConfig("toy", factories={"toy": f"{tmp_path}/mine.py:make"})
    for config, file in [(toy("broken"), "toy_envs.py"), (on_import, "mine.py")]:
        with pytest.raises(ArenaError, match=r"^env 'toy' raised") as caught:
            describe(config)
        assert file in str(caught.value) and "marl_server" not in str(caught.value)


def test_the_example_env_can_be_hosted():
    example = Path(__file__).parents[3] / "examples" / "my_env.py"
    config = EnvConfig("meet", {"size": 5}, {"meet": f"{example}:Meet"})
    assert describe(config).sides == (("walker_0", "walker_1"),)
    histories = hosted(config, schedule(2, 20)).values()
    assert {history.rows["walker_0"][-1].terminated for history in histories} == {True, False}


def test_a_process_that_hosts_pygame_envs_is_silent_and_can_be_terminated():
    skip_if_no_wheel("sisl/multiwalker-v10")
    script = """
import os, signal
from marl_server.envs.interface import EnvConfig
from tests.server.envs.playing import describe, open_copies, schedule
for id in ["classic/hanabi-v5", "sisl/multiwalker-v10", "CartPole-v0", "mpe/simple-v3"]:
    describe(EnvConfig(id))
open_copies(EnvConfig("butterfly/pistonball-v6"), schedule()).start()
os.kill(os.getpid(), signal.SIGTERM)
"""
    plain = {name: value for name, value in os.environ.items() if name[:4] not in ("SDL_", "PYGA")}
    done = subprocess.run(
        [sys.executable, "-uc", script],
        cwd=Path(__file__).parents[3],
        env=plain,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, "", "")
