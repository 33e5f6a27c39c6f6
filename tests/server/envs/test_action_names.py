"""An env names its actions in `metadata`."""

from dataclasses import replace

import pytest

from marl.errors import InputError
from marl.wire.envs import decode_description, encode_description
from marl_server.envs.catalogue import describe
from tests.server.envs.playing import toy


def names_of(env):
    return {name: seat.action_names for name, seat in env.seats.items() if seat.action_names}


def test_one_list_names_every_seats_actions_and_reaches_clients():
    env = decode_description(encode_description(describe(toy("Named", names=["stay", "gö"]))))
    assert names_of(env) == dict.fromkeys("0123", ("stay", "gö"))


def test_a_dict_names_the_actions_of_its_agents_only():
    assert names_of(describe(toy("Named", names={2: ["a", "b"]}))) == {"2": ("a", "b")}


def test_a_seat_is_the_same_whatever_its_actions_are_called():
    seat = describe(toy("Named", names=["a", "b"])).seats["0"]
    assert seat == replace(seat, action_names=())


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        (toy("Named", names="ab"), 'must be a list of strings, such as ["left", "right"]'),
        (toy("Named", names=[0, 1]), "must be a list of strings"),
        (toy("Named", names={0: "a", 1: "b"}), "must be a list of strings"),
        (toy("Named", names=["a", "b", "c"]), "names 3 actions, and 0 has 2"),
        (toy("Named", names=["a", "a"]), "gives two of 0's actions the name 'a'"),
        (toy("Named", names=["a", " "]), "has the name ' ', which is blank or not printable"),
        (toy("Named", names=["a", "\ud800"]), "not printable"),
        (toy("Named", names={4: ["a", "b"]}), "has the key '4', which is no agent"),
        (toy("Named", names=["a"], continuous=True), "is for Discrete actions, and 0 has Box"),
    ],
)
def test_wrong_names_are_refused_with_the_reason(config, complaint):
    with pytest.raises(InputError, match=r'metadata\["action_names"\]') as caught:
        describe(config)
    assert complaint in str(caught.value)
