from typing import ClassVar

import pytest

import marl
from marl.agent import RandomAgent


class Careful(RandomAgent):
    declared_settings: ClassVar = {"epsilon": 0.2, "depth": 3}


def test_a_class_gets_its_defaults_under_what_was_set(client):
    client.create_match("CartPole-v1", name="m", episodes=1)
    agent = client.play(Careful, "m", settings={"depth": 5})
    assert agent.setup.settings == {"epsilon": 0.2, "depth": 5}


def test_a_misspelt_setting_is_refused_with_the_near_miss(client):
    client.create_match("CartPole-v1", name="m", episodes=1)
    with pytest.raises(marl.InputError, match=r"no setting 'epsilom'. Did you mean 'epsilon'\?$"):
        client.play(Careful, "m", settings={"epsilom": 0.1})


def test_a_class_that_declares_nothing_takes_anything(client):
    client.create_match("CartPole-v1", name="m", episodes=1)
    assert client.play(RandomAgent, "m", settings={"any": 1}).setup.settings == {"any": 1}
