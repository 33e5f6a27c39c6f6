"""Human play on the live page. The player lives in the server, so a page may come and go."""

import asyncio
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
from gymnasium.spaces import Discrete

from marl import spaces
from marl.agent import Decision
from marl.batch import Array
from marl.description import Seat
from marl.errors import ArenaError, InputError, OutOfOrderError
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.envs import decode_description, decode_seats
from marl.wire.play import decode_rows, write_decision
from marl_server.envs.images import data_url
from marl_server.limits import Limits
from marl_server.matches.records import ActionLog, LoggedEpisode
from marl_server.sessions.session import DROPPED, Participant, Session
from marl_server.sessions.timers import Timer
from marl_server.state import ServerState
from marl_server.tournaments.entrant import Entrant
from marl_server.web.frames import WorkerRenderer
from marl_server.web.streaming import Json, Notifier

_MOST_NUMBERS = 2048
_LEAST_IMAGE_SIDE = 16


@dataclass
class Scene:
    """One row, as a person sees it. It waits for an action or, if it is final, to be dismissed."""

    number: int
    seat: Seat
    row: Rows
    earned: float
    """The seat's return so far."""
    logged: LoggedEpisode | None
    """None if the person may have no picture."""
    steps: int
    """How many of the logged steps led here."""

    @property
    def acts(self) -> bool:
        return bool(self.row.acts[0])

    def actions(self) -> range:
        space = self.seat.action_space
        assert isinstance(space, Discrete)
        return range(int(space.start), int(space.start + space.n))

    def legal(self) -> list[int]:
        if not self.acts:
            return []
        mask = self.row.mask
        return list(self.actions() if mask is None else compress(self.actions(), mask[0]))

    def shown(self) -> Json:
        space, actions = self.seat.observation_space, self.actions()
        leaves = zip(spaces.leaves(space), spaces.flatten(space, self.row.observation), strict=True)
        return {
            "number": self.number,
            "seat": self.seat.name,
            "episode": int(self.row.episode[0]),
            "kind": "move" if self.acts else "void" if self.row.void[0] else "result",
            "earned": self.earned,
            "actions": [actions.start, actions.stop],
            "legal": self.legal(),
            "observation": [
                {"path": leaf.path, **_leaf(np.asarray(column[0]))}
                for leaf, column in leaves
                if leaf.path != "/action_mask"
            ],
        }


class HumanPlayer:
    """A person's client. Like any other it has a session, which gives it all but the pictures."""

    def __init__(
        self,
        participant: Participant,
        find_log: Callable[[str], ActionLog | None],
        renderer: WorkerRenderer,
        limits: Limits,
    ) -> None:
        """`find_log` gives the action log of the match that a `Start` names."""
        self._find_log, self._renderer, self._limits = find_log, renderer, limits
        self._notifier, self._pages = Notifier(), 0
        self._timeout: Timer | None = None
        self._about: Json = {}
        self._ending: str | None = None
        self._seats: dict[str, Seat] = {}
        self._action_log: ActionLog | None = None
        self._watching = ExitStack()
        self._undrawn: LoggedEpisode | None = None
        self._scenes, self._numbers = deque[Scene](), itertools.count(1)
        self._tick = 0
        self._chosen = defaultdict[str, list[int]](list)
        self._earned = defaultdict[tuple[str, int], float](float)
        self._tally = Counter[str]()
        self._session = Session(participant)
        self._send(pb.PlayRequest(join=pb.Join()))
        self.playing = asyncio.create_task(self._play())

    async def views(self) -> AsyncGenerator[Json, None]:
        """What a page shows, now and after each change."""
        self._limits.require("ticket_streams", self._pages + 1, "one more page of this ticket is")
        self._pages += 1
        if self._timeout:
            self._timeout.cancel()
        try:
            async for _ in self._notifier.changes():
                yield await self._view()
        finally:
            self._pages -= 1
            if not self._pages:
                self._renderer.close()
            if not (self._pages or self._session.closed):
                leave = partial(self._session.close, DROPPED)
                self._timeout = Timer(self._limits.abandoned_seconds, leave)

    def answer(self, number: int, action: int | None) -> None:
        """Act in the scene of that number, or dismiss it if it is final."""
        if not (self._scenes and (scene := self._scenes[0]).number == number):
            raise OutOfOrderError("the game has moved on")
        if scene.acts:
            if action is None or action not in scene.legal():
                raise InputError(f"seat {scene.seat.name}: {action} is not a legal action")
            self._chosen[scene.seat.name].append(action)
        self._scenes.popleft()
        if scene.acts and not any(later.acts for later in self._scenes):
            self._act()
        self._notifier.notify()

    def dismiss_pages(self) -> None:
        self._notifier.notify(last=True)

    async def _play(self) -> None:
        try:
            async for response in self._session.responses():
                self._receive(response)
                self._notifier.notify()
        except ArenaError as error:
            self._ending = str(error)
        finally:
            self._session.close(DROPPED)
            self._leave_match()
            self.dismiss_pages()

    def _receive(self, response: pb.PlayResponse) -> None:
        match response.WhichOneof("message"):
            case "start":
                self._join_match(response.start)
            case "turn":
                self._take_turn(response.turn)
            case "save":
                self._send(pb.PlayRequest(saved=pb.Saved()))
            case "rejected":
                raise ArenaError(response.rejected.reason)
            case "end":
                self._leave_match()
                if not response.end.more:
                    self._ending = _ending(response.end)

    def _join_match(self, start: pb.Start) -> None:
        env, self._seats = decode_description(start.env), decode_seats(start.seats)
        if not all(isinstance(seat.action_space, Discrete) for seat in self._seats.values()):
            reason = "a person can play only Discrete actions"
            self._send(pb.PlayRequest(leave=pb.Leave(reason=reason)))
            raise InputError(reason)
        has_picture = start.copies == 1 and not env.hides_information  # Only one copy is logged.
        if has_picture and (action_log := self._find_log(start.match)):
            self._watching.enter_context(action_log.watching(self._notifier.notify))
            self._action_log = action_log
        self._about = {
            "env": env.id,
            "seats": list(self._seats),
            "hidden": env.hides_information,
            "move_seconds": start.clock.move_seconds,
        }
        self._send(pb.PlayRequest(ready=pb.Ready(about={"agent": "human"})))

    def _leave_match(self) -> None:
        self._watching.close()
        self._action_log = None
        self._earned.clear()
        self._close_turn()

    def _close_turn(self) -> None:
        """Drop the remaining scenes, except for the latest result."""
        self._chosen.clear()
        self._scenes = deque([scene for scene in self._scenes if not scene.acts][-1:])

    def _take_turn(self, turn: pb.Turn) -> None:
        self._close_turn()
        self._tick, scenes = turn.tick, []
        for message in turn.rows:
            seat = self._seats[message.seat]
            rows = decode_rows(message, seat, None)
            scenes += [self._scene(seat, rows[row : row + 1]) for row in range(len(rows))]
        self._scenes.extend(sorted(scenes, key=lambda scene: scene.acts))
        if not any(scene.acts for scene in scenes):
            self._act()

    def _scene(self, seat: Seat, row: Rows) -> Scene:
        key = seat.name, (episode := int(row.episode[0]))
        earned = self._earned.pop(key, 0.0) + float(row.reward[0])
        if row.acts[0]:
            self._earned[key] = earned
        elif not row.void[0]:
            self._tally["ahead" if earned > 0 else "behind" if earned < 0 else "level"] += 1
        logged = self._action_log.get(episode) if self._action_log else None
        return Scene(
            next(self._numbers), seat, row, earned, logged, len(logged.steps) if logged else 0
        )

    def _act(self) -> None:
        act = pb.Act(tick=self._tick)
        for seat, actions in self._chosen.items():
            write_decision(act.actions.add(), Decision(np.array(actions)), self._seats[seat])
        self._chosen.clear()
        self._send(pb.PlayRequest(act=act))

    def _send(self, request: pb.PlayRequest) -> None:
        self._session.receive(request)

    async def _view(self) -> Json:
        scene = next(iter(self._scenes), None)
        view = {**self._about, "ending": self._ending, "tally": dict(self._tally)}
        view["scene"] = scene.shown() if scene else None
        logged = scene.logged if scene else self._action_log.latest() if self._action_log else None
        if logged and logged is not self._undrawn:
            try:
                steps = scene.steps if scene else len(logged.steps)
                view["picture"] = await self._renderer.render(logged, steps)
            except ArenaError:
                self._undrawn = logged  # Show only the observation for the rest of this episode.
        return view


def _ending(end: pb.End) -> str:
    return "the match is over" if end.reason == pb.End.REASON_FINISHED else end.detail


class HumanPlayers:
    """The human players, by the participant that each one's ticket opens."""

    def __init__(self, state: ServerState, new_renderer: Callable[[], WorkerRenderer]) -> None:
        self._state, self._new_renderer = state, new_renderer
        self._players: dict[object, HumanPlayer] = {}

    async def views(self, participant: Participant) -> AsyncGenerator[Json, None]:
        """The player's views. The first page to ask for them takes the seat."""
        if (key := participant.key()) not in self._players:
            action_log, limits = partial(self._find_log, participant), self._state.pool.limits
            self._players[key] = player = HumanPlayer(
                participant, action_log, self._new_renderer(), limits
            )
            player.playing.add_done_callback(lambda _: self._players.pop(key))
        async with aclosing(self._players[key].views()) as views:
            async for view in views:
                yield view

    def at(self, participant: Participant) -> HumanPlayer:
        if participant.key() not in self._players:
            raise OutOfOrderError("no person holds this ticket's seats")
        return self._players[participant.key()]

    def close(self) -> None:
        for player in self._players.values():
            player.dismiss_pages()

    def _find_log(self, participant: Participant, name: str) -> ActionLog | None:
        if not isinstance(participant, Entrant):
            return next(
                (m.ticks.action_log for m in self._state.matches if m.settings.name == name), None
            )
        entrant = participant.entry.name
        own = (t for t in self._state.tournaments if t.entrants.get(entrant) is participant)
        playing = (m for t in own for m in t.matches if entrant in m.scheduled.series.entrants)
        return next((match.ticks.action_log for match in playing), None)


def _leaf(value: Array) -> Json:
    is_image = value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] == 3
    if is_image and min(value.shape[:2]) >= _LEAST_IMAGE_SIDE:
        return {"picture": data_url(value)}
    return {"shape": value.shape, "cells": list(map(_cell, value.ravel()[:_MOST_NUMBERS].tolist()))}


def _cell(value: float | str) -> str:
    """Text, since JSON has no NaN."""
    if isinstance(value, float):
        return format(round(value, 3), "z.4g")
    return value if isinstance(value, str) else str(int(value))
