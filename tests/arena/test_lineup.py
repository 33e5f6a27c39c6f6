from dataclasses import replace

import pytest

from marl.errors import InputError
from marl.learners.common import devices
from marl_arena.agents import lineup
from marl_arena.agents.names import AgentName
from marl_server.envs.catalogue import describe
from marl_server.envs.interface import EnvConfig


@pytest.fixture(scope="module")
def env():
    return describe(EnvConfig("mpe/simple_spread-v4", {"continuous_actions": True}))


def resolved(env, seat, group=None, settings=None, device="auto"):
    specs = lineup.from_flags(env, seat, group or {})
    lineup.resolve(env, specs, settings or {}, device, trust=False)
    return specs


def test_the_narrower_glob_takes_a_seat_and_a_group_holds_the_rest(env):
    specs = resolved(env, {"agent_1": "random"}, {"*": "ppo"})
    assert [(spec.seats, spec.agent.text) for spec in specs] == [
        (("agent_0", "agent_2"), "ppo"),
        (("agent_1",), "random"),
    ]


def test_a_setting_goes_to_every_learner_that_has_it(env):
    ddpg, ppo, random = resolved(
        env, {"*0": "ddpg", "*1": "ppo", "*2": "random"}, settings={"lr": 0.5, "tau": 0.1}
    )
    assert ddpg.settings["lr"] == ppo.settings["lr"] == 0.5
    assert ddpg.settings["tau"] == 0.1
    assert "tau" not in ppo.settings
    assert random.settings == {}


def test_a_seats_own_setting_wins_in_any_order(env):
    specs = resolved(env, {"*": "ppo"}, settings={"agent_1.lr": 0.1, "lr": 0.5})
    assert [spec.settings["lr"] for spec in specs] == [0.5, 0.1, 0.5]


def test_a_setting_that_its_seat_lacks_is_refused_though_another_has_it(env):
    with pytest.raises(InputError, match="ppo has no setting 'tau'"):
        resolved(env, {"*": "ddpg", "agent_1": "ppo"}, settings={"agent_1.tau": 0.1})


def test_a_runs_agent_takes_only_the_settings_that_no_learner_does():
    frozen = lineup.AgentSpec(("a",), AgentName("run", "runs/old@1"), saved_as="ppo")
    learner = lineup.AgentSpec(("b",), AgentName("learner", "ddpg"))
    lineup.assign_settings([frozen, learner], {"hidden": [8], "clip": 0.1}, ["a", "b"])
    assert frozen.settings == {"clip": 0.1}
    assert learner.settings["hidden"] == [8]


def test_each_seat_can_have_its_own_device(env, monkeypatch):
    monkeypatch.setattr(devices, "_count_gpus", lambda: 2)
    specs = resolved(env, {"*": "ppo"}, device={"agent_1": "cuda:1", "agent_[01]": "cpu"})
    assert [spec.device for spec in specs] == ["cpu", "cuda:1", "auto"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"greyscale": True}, "for uint8 images"), ({"pool": 2}, "only one side")],
)
def test_a_setting_that_does_not_suit_the_env_is_refused(env, settings, message):
    with pytest.raises(InputError, match=message):
        resolved(env, {}, {"*": "ppo"}, settings)


def armies(env, size, sides_known=True):
    """The env with so many seats on each of two sides, all of one role."""
    sides = tuple(tuple(f"{side}_{n}" for n in range(size)) for side in ("red", "blue"))
    names = sum(sides, ())
    seats = {n: replace(env.seats["agent_0"], name=n, index=i) for i, n in enumerate(names)}
    sides = sides if sides_known else tuple((name,) for name in names)
    return replace(env, seats=seats, roles=(names,), sides=sides, sides_known=sides_known)


def test_over_32_seats_share_a_learner_for_each_role_and_side_with_a_warning(env):
    few, many = armies(env, 16), armies(env, 17)
    assert [spec.warning for spec in lineup.from_algo("ppo", few, list(few.seats))] == [None] * 32
    red, blue = lineup.from_algo("ppo", many, list(many.seats))
    assert (red.seats, blue.seats) == many.sides
    assert red.warning == blue.warning
    assert red.label == "ppo in red_0, red_1, red_2 and 14 more"
    assert "34 seats are too many for a process each" in red.warning


@pytest.mark.parametrize("algo", ["ppo", "mappo"])
def test_many_seats_whose_sides_are_unknown_share_a_learner_for_each_role(env, algo):
    many = armies(env, 17, sides_known=False)
    assert [spec.seats for spec in lineup.from_algo(algo, many, list(many.seats))] == [*many.roles]


@pytest.mark.parametrize(
    ("seat", "players"),
    [
        ({"*": "random"}, 2),
        ({"*": "examples/bots/lowest.py", "red_0": "ppo"}, 162),
        ({"*": "random", "red_?": "ppo"}, 12),
        ({"*": "remote"}, 162),
    ],
    ids=str,
)
def test_a_glob_of_over_32_seats_shares_processes_unless_the_agent_is_a_users(env, seat, players):
    assert len(lineup.from_flags(armies(env, 81), seat, {})) == players


@pytest.mark.parametrize("algo", ["qmix", "vdn"])
def test_value_decomposition_has_one_learner_for_each_side_whichever_flag_names_it(algo):
    tag = describe(EnvConfig("mpe/simple_tag-v4", {}))
    for specs in lineup.from_algo(algo, tag, list(tag.seats)), resolved(tag, {"*": algo}):
        assert [(spec.seats, spec.warning) for spec in specs] == [(s, None) for s in tag.sides]
    with pytest.raises(InputError, match="adversary_0 and agent_0 are on different sides"):
        resolved(tag, {}, {"*": algo})


def test_value_decomposition_warns_when_a_side_is_named_seat_by_seat():
    spread = describe(EnvConfig("mpe/simple_spread-v4", {"N": 2}))
    specs = resolved(spread, {"agent_0": "qmix", "agent_1": "qmix"})
    assert all("several qmix learners" in spec.warning for spec in specs)


def test_value_decomposition_takes_seats_of_unknown_sides_for_allies_and_says_so(env):
    unknown = armies(env, 2, sides_known=False)
    (spec,) = lineup.from_algo("qmix", unknown, list(unknown.seats))
    assert spec.seats == tuple(unknown.seats)
    assert "declares no sides" in spec.warning
