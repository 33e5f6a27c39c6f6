"""A person's side of the play loop. It lives in the server, so a page may come and go."""

import asyncio
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack

import numpy as np
from gymnasium.spaces import Discrete

from marl.agent import Decision
from marl.description import Seat
from marl.errors import ArenaError, InputError, OutOfOrderError
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.decisions import write_decision
from marl.wire.envs import decode_description, decode_seats
from marl.wire.rows import decode_rows
from marl_server.limits import Limits
from marl_server.matches.session import DROPPED, Place, Session
from marl_server.matches.tap import Take, Tap
from marl_server.web.camera import Camera
from marl_server.web.news import Bell, Json
from marl_server.web.scenes import Scene


class Person:
    """It is a client like any other: all that it knows, but for pictures, comes by its session."""

    def __init__(
        self, place: Place, find_tap: Callable[[str], Tap | None], camera: Camera, limits: Limits
    ) -> None:
        """`find_tap` gives that of the match which a `Start` names."""
        self._find_tap, self._camera, self._limits = find_tap, camera, limits
        self._bell, self._pages = Bell(), 0
        self._patience: asyncio.TimerHandle | None = None
        self._about: Json = {}
        self._ending: str | None = None
        self._seats: dict[str, Seat] = {}
        self._tap: Tap | None = None
        self._tapping = ExitStack()
        self._undrawn: Take | None = None
        self._scenes, self._numbers = deque[Scene](), itertools.count(1)
        self._tick = 0
        self._chosen = defaultdict[str, list[int]](list)
        self._earned = defaultdict[tuple[str, int], float](float)
        self._tally = Counter[str]()
        self._session = Session(place)
        self._send(pb.PlayRequest(join=pb.Join()))
        self.playing = asyncio.create_task(self._play())

    async def views(self) -> AsyncGenerator[Json, None]:
        """What a page shows, now and after each change."""
        self._limits.require("ticket_streams", self._pages + 1, "one more page of this ticket is")
        self._pages += 1
        if self._patience:
            self._patience.cancel()
        try:
            async for _ in self._bell.rings():
                yield await self._view()
        finally:
            self._pages -= 1
            if not self._pages:
                self._camera.close()
            if not (self._pages or self._session.closed):
                self._patience = asyncio.get_running_loop().call_later(
                    self._limits.abandoned_seconds, self._session.close, DROPPED
                )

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
        self._bell.ring()

    def dismiss_pages(self) -> None:
        self._bell.ring(last=True)

    async def _play(self) -> None:
        try:
            async for response in self._session.responses():
                self._receive(response)
                self._bell.ring()
        except ArenaError as error:
            self._ending = str(error)
        finally:
            self._session.close(DROPPED)
            self._rise()
            self.dismiss_pages()

    def _receive(self, response: pb.PlayResponse) -> None:
        match response.WhichOneof("message"):
            case "start":
                self._sit(response.start)
            case "turn":
                self._take_turn(response.turn)
            case "save":
                self._send(pb.PlayRequest(saved=pb.Saved()))
            case "rejected":
                raise ArenaError(response.rejected.reason)
            case "end":
                self._rise()
                if not response.end.more:
                    self._ending = _told(response.end)

    def _sit(self, start: pb.Start) -> None:
        env, self._seats = decode_description(start.env), decode_seats(start.seats)
        if not all(isinstance(seat.action_space, Discrete) for seat in self._seats.values()):
            reason = "a person can play only Discrete actions"
            self._send(pb.PlayRequest(leave=pb.Leave(reason=reason)))
            raise InputError(reason)
        has_picture = start.copies == 1 and not env.hides_information  # A tap has only one copy.
        if has_picture and (tap := self._find_tap(start.match)):
            self._tapping.enter_context(tap.held(self._bell.ring))
            self._tap = tap
        self._about = {
            "env": env.id,
            "seats": list(self._seats),
            "hidden": env.hides_information,
            "move_seconds": start.clock.move_seconds,
        }
        self._send(pb.PlayRequest(ready=pb.Ready(about={"agent": "human"})))

    def _rise(self) -> None:
        self._tapping.close()
        self._tap = None
        self._earned.clear()
        self._close_turn()

    def _close_turn(self) -> None:
        """Of the scenes that are left, only the last result is still worth showing."""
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
        take = self._tap.take(episode) if self._tap else None
        return Scene(next(self._numbers), seat, row, earned, take, len(take.steps) if take else 0)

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
        take = scene.take if scene else self._tap.latest() if self._tap else None
        if take and take is not self._undrawn:
            try:
                steps = scene.steps if scene else len(take.steps)
                view["picture"] = await self._camera.shoot(take, steps)
            except ArenaError:
                self._undrawn = take  # The observation is there to play by, until the next episode.
        return view


def _told(end: pb.End) -> str:
    return "the match is over" if end.reason == pb.End.REASON_FINISHED else end.detail
