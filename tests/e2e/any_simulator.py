"""What the simulator of every language promises. A subclass names its example's command."""

import os
import shlex

import pytest

import marl_arena
import marl_server
from marl.errors import InputError
from marl_arena.checks.command import run_checks
from tests.e2e.certificates import self_signed
from tests.e2e.commands import Command, wait_until

RANDOM = {"*": "random"}


class AnySimulator:
    def test_it_keeps_every_rule(self, command):
        options = {"only": None, "move_time": 1, "max_steps": 100, "timeout": 20, "trust": False}
        findings = list(run_checks(f"cmd:{command}", None, kw={}, **options))
        assert {finding.status for finding in findings} == {"pass"}, findings

    def test_its_record_is_drawn(self, command, tmp_path):
        record = tmp_path / "record.jsonl"
        played = marl_arena.evaluate(f"cmd:{command}", group=RANDOM, episodes=1, record=record)
        film = marl_arena.watch(record, trust=True)
        assert film.returns == {seat: own.mean for seat, own in played.returns.items()}

    def test_an_argument_that_it_does_not_know_is_named(self, command):
        with pytest.raises(InputError, match="has no argument 'colour'"):
            marl_arena.evaluate(f"cmd:{command}", group=RANDOM, kw={"colour": "red"})

    def test_started_by_hand_it_serves_over_tls_until_the_server_stops(self, command, tmp_path):
        cert, key = self_signed(tmp_path)
        program, *arguments = shlex.split(command)
        with marl_server.serve(tls_cert=cert, tls_key=key, envs={"sim": "remote"}) as server:

            def started(**changes):
                variables = {"MARL_SERVER": server.address, "MARL_TLS_CA": str(cert)}
                variables |= {"MARL_TICKET": server.tickets["sim"], "MARL_COPIES": "3"} | changes
                return Command(*arguments, program=program, env=os.environ | variables)

            for changes, status, words in [
                ({"MARL_COPIES": "0"}, 2, "MARL_COPIES must be"),
                ({"MARL_TLS_CA": ""}, 1, "If it uses TLS, set MARL_TLS_CA"),
                ({"MARL_COPIES": "1", "MARL_KWARGS": '{"x": 1}'}, 1, "has no argument 'x'"),
            ]:
                with started(**changes) as refused:
                    result = refused.result()
                assert (result.status, words in result.err) == (status, True), result.err
            with started() as simulator:
                wait_until(lambda: server._state.pool.simulators.has_idle("sim"))
                where = {"server": server.address, "tls_ca": cert}
                played = marl_arena.evaluate("sim", group=RANDOM, episodes=6, copies=3, **where)
                assert (played.episodes, played.voided) == (6, 0)
                server.close()
                assert simulator.result() == (0, "", "")
