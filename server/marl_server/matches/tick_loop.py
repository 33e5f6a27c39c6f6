"""The tick loop: it sends rows to the players, gathers their actions, and steps the envs."""

import asyncio
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np

from marl import batch
from marl.batch import Array
from marl.description import EnvDescription
from marl.errors import ArenaError
from marl.rows import Rows
from marl.v1 import match_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.play import write_rows
from marl_server import logs
from marl_server.envs.interface import Actions, EpisodeSchedule, StepResult
from marl_server.matches.barrier import TickBarrier, merged
from marl_server.matches.episode_tracker import EpisodeTracker
from marl_server.matches.player import Answer, Player
from marl_server.matches.records import ActionLog, RecordWriter
from marl_server.matches.results import EpisodeResults, as_utf8
from marl_server.matches.stand_in import RandomOpening, StandIn
from marl_server.matches.teams import TeamReplay
from marl_server.workers.runners import EnvRunner, Pipeline

_UINT64_MAX = 2**64 - 1
_REASON_LENGTH = 4000
_SLICE_SECONDS = 0.005
"""After this long at one tick's turns, other matches are let in."""


class TickLoop:
    """Advances a match. Players are handled in seat order, never in order of arrival."""

    def __init__(
        self,
        settings: match_pb2.MatchSettings,
        env: EnvDescription,
        schedule: EpisodeSchedule,
        runner: EnvRunner,
        results: EpisodeResults,
        opening: RandomOpening | None = None,
    ) -> None:
        self.tick = self.steps = self.episodes = self.voided = 0
        self.void_reason = ""
        self.warnings: dict[str, str] = {}
        self.idle, self.unrewarded = list(env.seats), list(env.seats)
        """The seats that have not had to act, and those whose every reward has been 0."""
        self.results = results
        self.state_space = env.state_space if settings.grant_state else None
        self.tracker = EpisodeTracker(env, schedule, self.state_space, settings.grant_info)
        self._name = settings.name
        self._env, self._runner, self._budget = env, runner, schedule.episodes
        self._stand_in = StandIn(env.seats, schedule)
        self._opening = opening
        self._barrier: TickBarrier | None = None
        self._pipeline = Pipeline(runner) if len(runner.parts) > 1 else None
        self._last: Array | None = None  # Each copy's last episode, once the match winds down.
        self._recorder = RecordWriter(env, schedule) if settings.record else None
        self.action_log = ActionLog(env, schedule, self.tracker, self._recorder)
        self._teams: Sequence[TeamReplay] = ()
        self._team_of: dict[Player, TeamReplay] = {}
        self._resigned: dict[str, Rows] = {}  # Void rows for the next turn.
        self._unsent: dict[Player, list[Rows]] = {}  # This tick's, while lessons are drawn.

    def seat(self, players: Sequence[Player], teams: Sequence[TeamReplay]) -> None:
        self._teams = teams
        team_of = {player: team for team in teams for player in team.members}
        self._team_of = {player: team_of[player] for player in players}
        if whole := [tuple(player.seats) for player in players if player.whole]:
            self._barrier = TickBarrier(whole, len(self.tracker.current), self._stand_in)
            self._pipeline = None
        for player, team in self._team_of.items():  # A table must not be shown a row twice.
            player.may_hold = whole == [(player.name,)] and team.table is None

    @property
    def is_stepping(self) -> bool:
        """Whether a pipelined match has copies whose step `step` has yet to return."""
        return bool(self._pipeline)

    def resigned_from(self, episode: int) -> list[str]:
        return self._stand_in.seats_in(episode)

    async def ask(self, result: StepResult) -> dict[str, Actions]:
        """Send a step's rows to the players, and return the actions for those that act."""
        rows = result.rows
        if self._last is not None:
            rows = {seat: r[r.episode <= self._last[r.copy]] for seat, r in rows.items()}
            rows = {seat: some for seat, some in rows.items() if some}
        if self._barrier:
            rows = self._barrier.let_through(
                rows, self.tracker.current < (self._budget or math.inf)
            )
        if self._opening:
            rows = self._opening.divert(rows, self._stand_in)
        rows = self._with_resigned(self._stand_in.divert(rows))
        for some in rows.values():
            self.tracker.record(some)
        actions = await self._exchange(rows)
        self._stand_in.add_actions(actions)
        over = self._last is not None or self.episodes + self.voided >= (self._budget or math.inf)
        if not (actions or over or self.is_stepping):
            whole = ": its `whole` players wait for each other" if self._barrier else ""
            raise ArenaError(f"the env has unfinished episodes, but no seat is left to move{whole}")
        return actions

    async def step(self, actions: Mapping[str, Actions]) -> StepResult:
        """Step the envs. In a pipelined match the result is that of the other half's actions."""
        if self._recorder:
            self._recorder.record(actions)
        self.action_log.record(actions)
        stepper = self._runner if self._pipeline is None else self._pipeline
        return self.count(await stepper.step(actions))

    def count(self, result: StepResult) -> StepResult:
        """Add a step's result to the match's counters, results and records."""
        self.steps += result.steps
        if result.warnings:
            for cause in (cause for cause in result.warnings if cause not in self.warnings):
                self.warnings[cause] = text = as_utf8(result.warnings[cause])
                logs.event("env warning", match=self._name, warning=text)
        if self.idle or self.unrewarded:
            rows = result.rows
            self.idle = [s for s in self.idle if not (s in rows and rows[s].acts.any())]
            self.unrewarded = [
                s for s in self.unrewarded if not (s in rows and np.count_nonzero(rows[s].reward))
            ]
        if result.voided:
            result.rows = merged(self._voids_for([*result.voided]), result.rows)
        if finished := result.finished:
            self.episodes += len(finished.episode)
            self.tracker.finish(finished.episode)
            records = self._recorder.finish(finished) if self._recorder else []
            self.results.add_episodes(self.steps, finished, records)
        if result.voided:
            self._forget(result.voided)
        return result

    def wind_down(self) -> None:
        """Finish the episodes that are open, and show the players no others."""
        if self._last is None:
            self._last = self.tracker.current.copy()

    async def void(self) -> None:
        """Play the last turn, in which every open episode gets its void row."""
        await self._exchange(self._void_rows())
        if self._pipeline:  # A worker that is still busy would be killed, with its envs open.
            await self._pipeline.settle()

    def abandon(self) -> None:
        """Send the last turn without waiting for answers. It has no lessons, as nobody is saved."""
        if self._pipeline:
            self._pipeline.cancel()
        for player, own in self._unsent.items():  # They may be final rows, which nothing repeats.
            player.tell(self._turn(player, own))
        self._unsent = {}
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
        """Void rows for the seats that have had a row of any of these episodes."""
        copies = self.tracker.copies_in(np.array(episodes))
        rows = {seat: self.tracker.void(seat, copies) for seat in self._env.seats}
        return {seat: own for seat, own in rows.items() if own}

    def _forget(self, voided: Mapping[int, str]) -> None:
        episodes = [*voided]
        self.tracker.finish(np.array(episodes))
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
            self.tracker.record(some)
        rows = {seat: self.tracker.void(seat) for seat in self._env.seats}
        return self._with_resigned(merged(held, {seat: r for seat, r in rows.items() if r}))

    def _with_resigned(self, rows: dict[str, Rows]) -> dict[str, Rows]:
        resigned, self._resigned = self._resigned, {}
        return merged(resigned, rows) if resigned else rows

    async def _exchange(self, rows: Mapping[str, Rows]) -> dict[str, Actions]:
        asked = await self._send(rows)
        if not asked:
            await asyncio.sleep(0)  # Or stand-ins could starve the event loop.
        answers = [await answer for _, _, answer in asked]
        actions, held = {}, {}
        for (player, acting, _), answer in zip(asked, answers, strict=True):
            await self._team_of[player].accept(player, answer)
            self._log(player, answer.progress)
            for seat, decision in answer.decisions.items():
                actions[seat] = Actions(acting[seat].copy, decision.actions)
                if decision.resign is not None:
                    self._resign(acting[seat][decision.resign])
                    actions[seat] = Actions(*batch.take(actions[seat], ~decision.resign))
                    if answer.holds:
                        held[seat] = acting[seat][~decision.resign]
        if self._barrier:
            self._barrier.release(actions)
            if held:
                self._barrier.put_back(held, actions)
        return actions

    async def _send(
        self, rows: Mapping[str, Rows]
    ) -> list[tuple[Player, dict[str, Rows], asyncio.Future[Answer]]]:
        self.tick += 1
        self._unsent = {player: own for player in self._team_of if (own := _own(player, rows))}
        asked, pacer = [], _Pacer()
        for team in self._teams:
            await team.observe(rows)
            await pacer.pause()
        for player, own in list(self._unsent.items()):
            await pacer.pause()
            response = self._turn(player, own)
            await self._team_of[player].write_turn(response.turn, player)
            del self._unsent[player]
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
        self._resigned[rows.seat] = self.tracker.void(rows.seat, rows.copy)

    def _log(self, player: Player, progress: pb.Progress) -> None:
        player.updates = min(player.updates + progress.updates, _UINT64_MAX)
        if progress.metrics:
            self.results.add_metrics(self.steps, player.name, progress.metrics)


class _Pacer:
    """Cuts a run of short pieces of work, one for each of many players, into slices."""

    def __init__(self) -> None:
        self._began = time.monotonic()

    async def pause(self) -> None:
        if time.monotonic() - self._began > _SLICE_SECONDS:
            await asyncio.sleep(0)
            self._began = time.monotonic()


def _own(player: Player, rows: Mapping[str, Rows]) -> list[Rows]:
    return [rows[seat] for seat in player.seats if seat in rows]
