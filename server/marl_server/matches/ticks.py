"""The loop of a match that has begun: rows out to the players, their actions in to the envs."""

import asyncio
import math
from collections.abc import Mapping, Sequence

import numpy as np

from marl import batch
from marl.batch import Array
from marl.description import EnvDescription
from marl.errors import ArenaError
from marl.rows import Rows
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.rows import write_rows
from marl_server import logs
from marl_server.envs.copies import Actions, Outcome, Schedule
from marl_server.matches.barrier import Barrier, merged
from marl_server.matches.ledger import Ledger
from marl_server.matches.opening import Opening
from marl_server.matches.player import Answer, Player
from marl_server.matches.recorder import Recorder
from marl_server.matches.results import Results
from marl_server.matches.standin import StandIn
from marl_server.matches.tap import Tap
from marl_server.matches.team import Team
from marl_server.workers.crew import Crew

_UINT64_MAX = 2**64 - 1
_REASON_LENGTH = 4000


class Ticks:
    """Advances a match. Players are always dealt with in seat order, never in order of arrival."""

    def __init__(
        self,
        settings: match_pb2.MatchSettings,
        env: EnvDescription,
        schedule: Schedule,
        crew: Crew,
        results: Results,
        opening: Opening | None = None,
    ) -> None:
        self.tick = self.steps = self.episodes = self.voided = 0
        self.void_reason = ""
        self.results = results
        self.state_space = env.state_space if settings.grant_state else None
        self.ledger = Ledger(env, schedule, self.state_space, settings.grant_info)
        self._name = settings.name
        self._env, self._crew, self._budget = env, crew, schedule.episodes
        self._stand_in = StandIn(env.seats, schedule)
        self._opening = opening
        self._barrier: Barrier | None = None
        self._last: Array | None = None  # Each copy's last episode, once the match winds down.
        self._recorder = Recorder(env, schedule) if settings.record else None
        self.tap = Tap(env, schedule, self.ledger, self._recorder)
        self._teams: Sequence[Team] = ()
        self._team_of: dict[Player, Team] = {}
        self._resigned: dict[str, Rows] = {}  # Void rows for the next turn.

    def seat(self, players: Sequence[Player], teams: Sequence[Team]) -> None:
        self._teams = teams
        self._team_of = {p: team for p in players for team in teams if p in team.members}
        if whole := [tuple(player.seats) for player in players if player.whole]:
            self._barrier = Barrier(whole, len(self.ledger.current), self._stand_in)

    async def ask(self, outcome: Outcome) -> dict[str, Actions]:
        """Send out an outcome's rows, and return the actions for those that act."""
        rows = outcome.rows
        if self._last is not None:
            rows = {seat: r[r.episode <= self._last[r.copy]] for seat, r in rows.items()}
            rows = {seat: some for seat, some in rows.items() if some}
        if self._barrier:
            rows = self._barrier.let_through(rows, self.ledger.current < (self._budget or math.inf))
        if self._opening:
            rows = self._opening.divert(rows, self._stand_in)
        rows = self._with_resigned(self._stand_in.divert(rows))
        for some in rows.values():
            self.ledger.note(some)
        actions = await self._exchange(rows)
        self._stand_in.add_actions(actions)
        over = self._last is not None or self.episodes + self.voided >= (self._budget or math.inf)
        if not (actions or over):
            whole = ": its `whole` players wait for each other" if self._barrier else ""
            raise ArenaError(f"the env has unfinished episodes, but no seat is left to move{whole}")
        return actions

    async def step(self, actions: Mapping[str, Actions]) -> Outcome:
        if self._recorder:
            self._recorder.note(actions)
        self.tap.note(actions)
        return self.count(await self._crew.step(actions))

    def count(self, outcome: Outcome) -> Outcome:
        self.steps += outcome.steps
        if outcome.voided:
            outcome.rows = merged(self._voids_for([*outcome.voided]), outcome.rows)
        if finished := outcome.finished:
            self.episodes += len(finished.episode)
            self.ledger.finish(finished.episode)
            records = self._recorder.finish(finished) if self._recorder else []
            self.results.add_episodes(self.steps, finished, records)
        if outcome.voided:
            self._forget(outcome.voided)
        return outcome

    def wind_down(self) -> None:
        """Finish the episodes that are open, and show the players no others."""
        if self._last is None:
            self._last = self.ledger.current.copy()

    async def void(self) -> None:
        """Play the last turn, in which every open episode gets its void row."""
        await self._exchange(self._void_rows())

    def abandon(self) -> None:
        """Send the last turn, and wait for no answer. It has no lessons: nobody will be saved."""
        self.tick += 1
        rows = self._void_rows()
        for player in self._team_of:
            if own := _own(player, rows):
                player.tell(self._turn(player, own))

    async def save(self) -> None:
        saving = {player: player.save(self.tick) for player in self._team_of}
        for player, progress in saving.items():
            self._log(player, await progress)

    def _voids_for(self, episodes: Sequence[int]) -> dict[str, Rows]:
        """For the seats that have seen any of these. Like any final rows, they may be held back."""
        copies = self.ledger.copies_in(np.array(episodes))
        rows = {seat: self.ledger.void(seat, copies) for seat in self._env.seats}
        return {seat: own for seat, own in rows.items() if own}

    def _forget(self, voided: Mapping[int, str]) -> None:
        episodes = [*voided]
        self.ledger.finish(np.array(episodes))
        self.voided += len(episodes)
        self.void_reason = voided[episodes[-1]].encode(errors="replace").decode()[-_REASON_LENGTH:]
        if self._barrier:
            self._barrier.forget(episodes)
        if self._recorder:
            self._recorder.forget(episodes)
        logs.event("episodes voided", match=self._name, count=len(voided), reason=self.void_reason)

    def _void_rows(self) -> dict[str, Rows]:
        held = self._barrier.drain() if self._barrier else {}
        for some in held.values():
            self.ledger.note(some)
        rows = {seat: self.ledger.void(seat) for seat in self._env.seats}
        return self._with_resigned(merged(held, {seat: r for seat, r in rows.items() if r}))

    def _with_resigned(self, rows: dict[str, Rows]) -> dict[str, Rows]:
        resigned, self._resigned = self._resigned, {}
        return merged(resigned, rows) if resigned else rows

    async def _exchange(self, rows: Mapping[str, Rows]) -> dict[str, Actions]:
        for team in self._teams:
            team.observe(rows)
        asked = self._send(rows)
        if not asked:
            await asyncio.sleep(0)  # Or stand-ins could keep the loop to themselves.
        answers = [await answer for _, _, answer in asked]
        actions = {}
        for (player, acting, _), answer in zip(asked, answers, strict=True):
            self._team_of[player].accept(player, answer)
            self._log(player, answer.progress)
            for seat, decision in answer.decisions.items():
                actions[seat] = Actions(acting[seat].copy, decision.actions)
                if decision.resign is not None:
                    self._resign(acting[seat][decision.resign])
                    actions[seat] = Actions(*batch.take(actions[seat], ~decision.resign))
        return actions

    def _send(
        self, rows: Mapping[str, Rows]
    ) -> list[tuple[Player, dict[str, Rows], asyncio.Future[Answer]]]:
        self.tick += 1
        asked = []
        for player, team in self._team_of.items():
            if own := _own(player, rows):
                response = self._turn(player, own)
                team.write_turn(response.turn, player)
                acting = {some.seat: some for some in map(Rows.acting, own) if some}
                asked.append((player, acting, player.ask(response, acting)))
        return asked

    def _turn(self, player: Player, own: Sequence[Rows]) -> pb.PlayResponse:
        response = pb.PlayResponse()
        turn = response.turn
        turn.tick, turn.step = self.tick, self.steps
        for some in own:
            write_rows(turn.rows.add(), some, player.seats[some.seat], self.state_space)
        return response

    def _resign(self, rows: Rows) -> None:
        self._stand_in.take_over(rows)
        self._resigned[rows.seat] = self.ledger.void(rows.seat, rows.copy)

    def _log(self, player: Player, progress: pb.Progress) -> None:
        player.updates = min(player.updates + progress.updates, _UINT64_MAX)
        if progress.metrics:
            self.results.add_metrics(self.steps, player.name, progress.metrics)


def _own(player: Player, rows: Mapping[str, Rows]) -> list[Rows]:
    return [rows[seat] for seat in player.seats if seat in rows]
