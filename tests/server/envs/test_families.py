"""Each library's rows against that library's own loop: observations, returns and endings."""

import importlib
import random
import sys

import numpy as np
import pytest

from marl.envs.families import FAMILIES, Family
from marl.errors import InputError, NotFoundError
from marl_server.envs import registry
from marl_server.envs.catalogue import describe, list_envs, open_renderer
from marl_server.envs.interface import EnvConfig
from tests.server.envs.playing import History, Row, assert_same, hosted, schedule


def replayed(config, plan):
    """Each episode's seed and history."""
    histories = hosted(config, plan)
    assert sorted(histories) == list(range(plan.episodes))
    return [(plan.seeds(np.array([k])).item(), histories[k]) for k in sorted(histories)]


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("balance", {"max_steps": 12}), ("simple_tag", {"max_steps": 4, "continuous_actions": False})],
)
def test_vmas(name, kwargs):
    import vmas

    for seed, history in replayed(EnvConfig(f"vmas/{name}", kwargs), schedule(2, 3)):
        env = vmas.make_env(name, 1, dict_spaces=True, terminated_truncated=True, **kwargs)
        steps = [(env.reset(seed), dict.fromkeys(history.rows, 0), False, False)]
        for actions in history.actions:
            steps.append(env.step({a: np.array([action]) for a, action in actions.items()})[:4])
        for seat, rows in history.rows.items():
            for row, (observations, rewards, *ending) in zip(rows, steps, strict=True):
                np.testing.assert_allclose(row.observation, observations[seat][0], atol=1e-4)
                assert row.reward == pytest.approx(float(rewards[seat]), abs=1e-3)
                assert [row.terminated, row.truncated] == list(map(bool, ending))
            assert history.returns[seat] == pytest.approx(sum(row.reward for row in rows))


def test_many_copies_of_vmas_begin_as_its_own_reset_begins_them():
    import vmas

    episodes = replayed(EnvConfig("vmas/balance", {"max_steps": 1}), schedule(40, 40))
    theirs = vmas.make_env("balance", 40).reset(episodes[0][0])[0]
    ours = [history.rows["agent_0"][0].observation for _, history in episodes]
    np.testing.assert_equal(np.array(ours), theirs.numpy())


@pytest.mark.parametrize(("name", "limit"), [("CartPole-v1", 20), ("Pong-v5", 5)])
def test_envpool(name, limit):
    import envpool

    episodes = replayed(EnvConfig(f"envpool/{name}", {"max_episode_steps": limit}), schedule(2, 4))
    for number, (seed, history) in enumerate(episodes):
        both_began = number < 2 or len({len(h.actions) for _, h in episodes[:2]}) == 1
        # A copy goes on from the seed that its pool was built with.
        played = [(seed, history)] if both_began else episodes[number - 2 : number + 1 : 2]
        pool = envpool.make_gymnasium(name, seed=played[0][0], max_episode_steps=limit)
        for _, each in played:
            theirs = History(returns={"agent_0": 0})
            theirs.rows["agent_0"].append(Row(pool.reset()[0][0], None, 0, False, False))
            for actions in each.actions:
                observation, *results, _ = pool.step(np.array([actions["agent_0"]]))
                theirs.rows["agent_0"].append(Row(observation[0], None, *(r[0] for r in results)))
                theirs.returns["agent_0"] += results[0][0]
        assert_same(history, theirs)


@pytest.mark.parametrize(
    ("name", "kwargs"),
    [("kuhn_poker", {"players": 3}), ("leduc_poker", {}), ("goofspiel", {"num_cards": 4})],
)
def test_openspiel(name, kwargs):
    import pyspiel

    game = pyspiel.load_game(name, kwargs)
    players = {f"player_{player}": player for player in range(game.num_players())}
    for seed, history in replayed(EnvConfig(f"openspiel/{name}", kwargs), schedule(3, 8)):
        state, chance, moves = game.new_initial_state(), random.Random(seed), iter(history.actions)
        theirs = History()
        while not state.is_terminal():
            if state.is_chance_node():
                state.apply_action(chance.choices(*zip(*state.chance_outcomes(), strict=True))[0])
                continue
            for seat in (actions := next(moves)):
                tensor = np.array(state.information_state_tensor(players[seat]), np.float32)
                mask = np.array(state.legal_actions_mask(players[seat]), bool)
                theirs.rows[seat].append(Row(tensor, mask, 0, False, False))
            if state.is_simultaneous_node():
                state.apply_actions(list(actions.values()))
            else:
                state.apply_action(actions[f"player_{state.current_player()}"])
        theirs.returns = dict(zip(players, state.returns(), strict=True))
        for seat, total in theirs.returns.items():
            tensor = np.array(state.information_state_tensor(players[seat]), np.float32)
            nothing = np.zeros(game.num_distinct_actions(), bool)
            theirs.rows[seat].append(Row(tensor, nothing, total, True, False))
        assert_same(history, theirs)


def test_a_game_that_draws_its_own_chance_follows_the_seed():
    def deals(seed):
        histories = hosted(EnvConfig("openspiel/negotiation"), schedule(1, 4, seed)).values()
        return [history.rows["player_0"][0].observation.tobytes() for history in histories]

    assert deals(1) == deals(1) != deals(2) and len(set(deals(1))) == 4


def test_magent2():
    from magent2.environments import battle_v4

    kwargs = {"map_size": 12, "max_cycles": 30}
    for seed, history in replayed(EnvConfig("magent2/battle-v4", kwargs), schedule(1, 2)):
        env, theirs = battle_v4.parallel_env(**kwargs), History()
        for agent, observation in env.reset(seed)[0].items():
            theirs.rows[agent].append(Row(observation.copy(), None, 0, False, False))
            theirs.returns[agent] = 0
        for actions in history.actions:
            observations, rewards, terminated, truncated, _ = env.step(actions)
            for a in actions:
                reward = float(rewards[a])
                row = Row(observations[a].copy(), None, reward, terminated[a], truncated[a])
                theirs.rows[a].append(row)
                theirs.returns[a] += reward
        assert_same(history, theirs)


@pytest.mark.parametrize(
    ("id", "sizes"),
    [
        ("magent2/battle-v4", [81, 81]),
        ("vmas/simple_tag", [3, 1]),
        ("vmas/balance", [3]),
        ("openspiel/kuhn_poker", [1, 1]),
        ("openspiel/tiny_hanabi", [2]),
        ("openspiel/euchre", [2, 2]),
    ],
)
def test_sides_are_known(id, sizes):
    env = describe(EnvConfig(id))
    assert env.sides_known and list(map(len, env.sides)) == sizes


@pytest.mark.parametrize("id", ["envpool/Pong-v5", "magent2/battle-v4"])
def test_it_draws(id):
    renderer = open_renderer(describe(EnvConfig(id)), {})
    renderer.reset(1)
    assert renderer.render().std() > 0


@pytest.mark.parametrize(
    ("id", "kwargs", "kind", "words"),
    [
        ("vmas/balanse", {}, NotFoundError, "Did you mean 'vmas/balance'"),
        ("vmas/balance", {"n_agent": 4}, InputError, "refuses n_agent=4"),
        ("vmas/balance", {"device": "abacus"}, InputError, "refuses device='abacus'"),
        ("openspiel/kuhn_poker", {"player": 3}, InputError, "Unknown parameter 'player'"),
        ("envpool/Pong-v5", {"seed": 3}, InputError, "the match sets seed"),
        ("envpool/Pong-v5", {"stack": 3}, InputError, "stack"),
    ],
)
def test_a_wrong_name_or_argument_is_named(id, kwargs, kind, words):
    with pytest.raises(kind, match=words):
        describe(EnvConfig(id, kwargs))


def test_each_family_is_listed_or_says_what_to_install(monkeypatch):
    for family in FAMILIES:
        assert importlib.import_module(f"marl.envs.{family.name}").names()
    monkeypatch.setattr(sys, "prefix", "/nowhere")
    monkeypatch.setattr(Family, "installed", property(lambda self: self.name != "vmas"))
    monkeypatch.setattr("marl.envs.vmas.find_spec", lambda name: None)
    monkeypatch.setattr("marl_server.envs.catalogue.all_entries", dict)
    listed = list_envs({})
    assert {("openspiel/kuhn_poker", "aec", ""), ("vmas/*", "parallel", "the vmas extra")} < {
        *listed
    }
    with pytest.raises(InputError, match="needs the vmas extra"):
        registry.find("vmas/balance", {})
