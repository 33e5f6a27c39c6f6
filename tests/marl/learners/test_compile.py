import functools
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium.spaces import Box

from marl import InputError
from marl.learners import ALGORITHMS
from marl.replay.transitions import TransitionAssembler
from tests.marl.learners import toys
from tests.marl.learners.toys import ONE_UPDATE, SEATS, build, exercise, weights


@pytest.fixture
def graphs(monkeypatch):
    """Those that get compiled, by a backend that traces them but writes no C++."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    monkeypatch.setenv("CXX", sys.executable)
    return traced


def assert_learns_as_without(algorithm, seat, **settings):
    settings |= ONE_UPDATE[algorithm]
    plain, compiled = (build(algorithm, seat, compile=on, **settings) for on in (False, True))
    for learner in (plain, compiled):
        exercise(learner, range(3))
    expected = safetensors.numpy.load(weights(plain))
    plain.load(compiled.save())
    for name, array in safetensors.numpy.load(weights(plain)).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5, err_msg=name)
    assert weights(plain) == weights(compiled)


def test_a_compiled_learner_learns_the_same_and_its_checkpoint_loads_without(algorithm, graphs):
    assert_learns_as_without(algorithm, SEATS[algorithm])
    assert 1 <= len(graphs) <= 3


def test_convolutions_and_the_users_network_compile(graphs):
    pictured = replace(toys.CHOOSING, observation_space=Box(0, 255, (18, 18, 3), np.uint8))
    assert_learns_as_without("ppo", pictured)
    assert_learns_as_without(
        "ddpg", toys.STEERING, network=f"{Path(toys.__file__).parent}/nets.py:Awkward"
    )
    assert len(graphs) == 2 + 3


def test_other_numbers_of_rows_compile_nothing_more(graphs):
    learner = build("ppo", compile=True, rollout=1, horizon=1, epochs=1, copies=1)
    for count in (32, 1, 2, 3, 64, 7):
        rows = toys.random_rows(toys.CHOOSING, count=count)
        assembler = TransitionAssembler(toys.CHOOSING, count)
        assembler.observe(rows)
        decision = learner.act(rows)
        assembler.acted(decision.actions, decision.extras)
        assert learner.remember(assembler.observe(replace(rows, move=rows.move + 1))).updates == 1
    assert len(graphs) == 2  # The actor and the critic.


def test_a_missing_compiler_is_named_but_is_not_needed_to_play(algorithm, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    player = build(algorithm, compile=True, training=False)
    with pytest.raises(InputError, match=r"C\+\+ compiler, and 'no-such-compiler' is not found"):
        ALGORITHMS[algorithm].check(replace(player.setup, training=True))


@pytest.mark.skipif(not shutil.which("g++"), reason="no C++ compiler")
def test_the_real_compiler_learns_the_same(request):
    request.addfinalizer(lambda: torch.set_flush_denormal(False))  # torch 2.4's kernels turn it on.
    torch.compiler.reset()
    assert_learns_as_without("ppo", toys.CHOOSING, hidden=[8])
