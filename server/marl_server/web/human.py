"""Human play on the live page. The player lives in the server, so a page may come and go."""

import asyncio
import itertools
import random
import secrets
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial

import numpy as np
from gymnasium.spaces import Discrete

from marl.agent import Decision
from marl.description import Seat
from marl.errors import ArenaError, InputError, OutOfOrderError
from marl.rows import Rows
from marl.v1 import play_pb2 as pb
from marl.wire.envs import decode_description, decode_seats
from marl.wire.play import decode_rows, write_decision
from marl_server.limits import Limits
from marl_server.matches.player import Player
from marl_server.matches.records import ActionLog, LoggedEpisode
from marl_server.matches.tick_loop import TickLoop
from marl_server.sessions.session import DROPPED, Participant, Session
from marl_server.sessions.timers import Timer
from marl_server.state import ServerState
from marl_server.tournaments.entrant import Entrant
from marl_server.web.frames import WorkerRenderer
from marl_server.web.scenes import Scene
from marl_server.web.scorecards import MatchScorecard, TournamentScorecard
from marl_server.web.streaming import Json, Notifier, Viewer

_DRAWN_BY_THE_PAGE = ("classic/", "mpe/")
_LOOK_SECONDS = 0.1
_CLOCK_SECONDS = 5.0
"""How often a page's countdown is set anew. A stall stops only the server's."""
_MOST_RESULTS = 50
"""That wait to be dismissed. They pile up while games end without a move of the person's."""


class HumanPlayer:
    """A person's client. Like any other it has a session, which gives it the rows of its seats."""

    def __init__(
        self,
        participant: Participant,
        scorecard: MatchScorecard | TournamentScorecard,
        notifier: Notifier,
        renderer: WorkerRenderer,
        limits: Limits,
    ) -> None:
        self._scorecard, self._renderer, self._limits = scorecard, renderer, limits
        self._notifier, self._pages = notifier, 0
        self._timeout: Timer | None = None
        self._about: Json = {}
        self._ending: str | None = None
        self._seats: dict[str, Seat] = {}
        self._ticks: TickLoop | None = None
        self._action_log: ActionLog | None = None
        self._watching = ExitStack()
        self._undrawn: LoggedEpisode | None = None
        # A page that outlives a server must not take the next one's scenes for those it answered.
        self._numbers = itertools.count(secrets.randbits(48))
        self._scenes = deque[Scene]()
        """Those that wait for the person, in order."""
        self._seen: Scene | None = None
        self._latest: dict[tuple[str, int], Scene] = {}
        """Each seat's latest move in each episode that is under way."""
        self._forfeited: set[int] = set()
        """The episodes of this match that forfeits have settled, and which are only played out."""
        self._tick = 0
        self._chosen = defaultdict[str, list[Scene]](list)
        self._session = Session(participant)
        self._send(pb.PlayRequest(join=pb.Join()))
        self.playing = asyncio.create_task(self._play())

    @property
    def is_over(self) -> bool:
        return self._scorecard.host.end is not None

    async def views(self, viewer: Viewer) -> AsyncGenerator[Json, None]:
        """What a page shows, now and after each change."""
        self._limits.require("ticket_streams", self._pages + 1, "one more page of this ticket is")
        self._pages += 1
        if self._timeout:
            self._timeout.cancel()
        is_timed = isinstance(self._scorecard, TournamentScorecard)
        try:
            async for _ in self._notifier.changes(_CLOCK_SECONDS if is_timed else None):
                if viewer.hidden and self._has_unseen_move():
                    yield {"due": True}  # Sending the board would start the clock.
                    while viewer.hidden and self._has_unseen_move():
                        await asyncio.sleep(_LOOK_SECONDS)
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
        if scene.kind == "move" and action not in scene.legal():
            raise InputError(f"seat {scene.seat.name}: {action} is not a legal action")
        self._scenes.popleft()
        if scene.kind == "move":
            scene.played = action
            self._act_if_chosen()
        else:
            self._scorecard.go_on()
        self._notifier.notify()

    def dismiss_pages(self) -> None:
        self._notifier.notify(last=True)

    async def _play(self) -> None:
        try:
            async for response in self._session.responses():
                self._receive(response)
                self._notifier.notify()
        except ArenaError as error:
            end = self._scorecard.host.end
            self._ending = _ending(end, self._scorecard.noun) if end else str(error)
        finally:
            self._session.close(DROPPED)
            self._leave_match()
            self._scorecard.close()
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
                    self._ending = _ending(response.end, self._scorecard.noun)

    def _join_match(self, start: pb.Start) -> None:
        env, self._seats = decode_description(start.env), decode_seats(start.seats)
        if not all(isinstance(seat.action_space, Discrete) for seat in self._seats.values()):
            reason = "a person can play only Discrete actions"
            self._send(pb.PlayRequest(leave=pb.Leave(reason=reason)))
            raise InputError(reason)
        self._ticks = self._scorecard.start()
        has_picture = not (env.hides_information or env.id.startswith(_DRAWN_BY_THE_PAGE))
        if self._ticks and has_picture and start.copies == 1:  # Only one copy is logged.
            self._action_log = self._ticks.action_log
            self._watching.enter_context(self._action_log.watching())
        self._about = {
            "env": env.id,
            "kwargs": dict(env.kwargs) if env.id.startswith(_DRAWN_BY_THE_PAGE) else {},
            "hidden": env.hides_information,
        }
        self._send(pb.PlayRequest(ready=pb.Ready(about={"agent": "human"})))

    def _leave_match(self) -> None:
        self._close_turn()
        self._scenes.extend(map(self._voided, self._latest.values()))
        self._latest.clear()
        self._forfeited.clear()
        self._watching.close()
        self._ticks = self._action_log = None

    def _close_turn(self) -> None:
        """Drop the moves that were not made in time."""
        self._chosen.clear()
        results = [scene for scene in self._scenes if scene.kind != "move"]
        self._scenes = deque(results[-_MOST_RESULTS:])

    def _take_turn(self, turn: pb.Turn) -> None:
        self._close_turn()
        self._tick, scenes = turn.tick, list[Scene]()
        for message in turn.rows:
            seat = self._seats[message.seat]
            rows = decode_rows(message, seat, None)
            scenes += filter(
                None, (self._take_row(seat, rows[i : i + 1]) for i in range(len(rows)))
            )
        self._scenes.extend(sorted(scenes, key=lambda scene: scene.kind == "move"))
        # In a tournament an empty Act would say that somebody who ran out of time is back.
        if self._chosen or isinstance(self._scorecard, MatchScorecard):
            self._act_if_chosen()

    def _take_row(self, seat: Seat, row: Rows) -> Scene | None:
        """The scene to show for it, if any."""
        key = seat.name, (episode := int(row.episode[0]))
        game = self._scorecard.game(seat.name, episode)
        before = replace(self._latest.pop(key, Scene(0, "move", seat, game)), game=game)
        if row.void[0] and not self._scorecard.is_decided(episode):
            return self._voided(before)
        logged = self._action_log.get(episode) if self._action_log else None
        scene = before.followed_by(next(self._numbers), row, logged)
        if scene.kind == "move":
            self._chosen[seat.name].append(scene)
        if self._scorecard.is_decided(episode):
            # Nobody plays on against a stand-in: the env's episode is played out at random.
            scene.played = random.choice(scene.legal()) if scene.kind == "move" else None
            is_news = episode not in self._forfeited
            self._forfeited.add(episode)
            return self._voided(before) if is_news else None
        if scene.kind == "move":
            self._latest[key] = scene
        else:
            self._scorecard.finish(scene.earned)
        return scene

    def _voided(self, scene: Scene) -> Scene:
        return replace(scene, number=next(self._numbers), kind="void")

    def _act_if_chosen(self) -> None:
        """Answer the turn, once every move in it has been made."""
        if any(scene.kind == "move" for scene in self._scenes):
            return
        act = pb.Act(tick=self._tick)
        for seat, scenes in self._chosen.items():
            decision = Decision(np.array([scene.played for scene in scenes]))
            write_decision(act.actions.add(), decision, self._seats[seat])
        self._chosen.clear()
        self._send(pb.PlayRequest(act=act))

    def _send(self, request: pb.PlayRequest) -> None:
        self._session.receive(request)

    def _has_unseen_move(self) -> bool:
        return (
            bool(self._scenes)
            and self._scenes[0].kind == "move"
            and self._scenes[0] is not self._seen
        )

    async def _view(self) -> Json:
        view: Json = {**self._about, "ending": self._ending}
        if self._ending:  # The server may be about to stop, so no result can wait its turn.
            *unseen, scene = self._scenes or [None]
            view["unseen"] = [each.summary() for each in unseen if each]
        else:
            scene = self._scenes[0] if self._scenes else next(reversed(self._latest.values()), None)
        view["scene"] = scene.shown() if scene else None
        view["game"] = view["scene"]["game"] if scene else self._coming_game()
        view |= await self._scorecard.summary()
        if scene and scene.logged and scene.logged is not self._undrawn:
            try:
                view["picture"] = await self._renderer.render(scene.logged, scene.steps)
            except ArenaError:
                self._undrawn = scene.logged  # Show the observation for the rest of this episode.
        if self._scenes and self._scenes[0] is scene and scene.kind == "move":
            self._seen, view["seconds_left"] = scene, self._scorecard.show_move()
        return view

    def _coming_game(self) -> Json | None:
        """The one in which the others are to move first."""
        begun = self._ticks.action_log.start() if self._ticks else None
        if not begun or begun.episode in self._forfeited:
            return None
        return self._scorecard.game(next(iter(self._seats)), begun.episode)()


def _ending(end: pb.End, noun: str) -> str:
    """Without the error in its detail, which can tell what an env or another player hides."""
    return {
        pb.End.REASON_FINISHED: f"the {noun} is over",
        pb.End.REASON_LEFT: f"the {noun} has ended: {end.detail.partition(':')[0]}",
        pb.End.REASON_DELETED: f"the {noun} was stopped",
    }.get(end.reason, f"the {noun} failed")


class HumanPlayers:
    """The human players, by the participant that each one's ticket opens."""

    def __init__(self, state: ServerState, new_renderer: Callable[[], WorkerRenderer]) -> None:
        self._state, self._new_renderer = state, new_renderer
        self._players: dict[object, HumanPlayer] = {}

    async def views(self, participant: Participant, viewer: Viewer) -> AsyncGenerator[Json, None]:
        """The player's views. The first page to ask for them takes the seat."""
        if (key := participant.key()) not in self._players:
            self._players[key] = player = self._new_player(participant)
            player.playing.add_done_callback(lambda _: self._retire(key))
        async with aclosing(self._players[key].views(viewer)) as views:
            async for view in views:
                yield view

    def at(self, participant: Participant) -> HumanPlayer:
        if participant.key() not in self._players:
            raise OutOfOrderError("no person holds this ticket's seats")
        return self._players[participant.key()]

    def close(self) -> None:
        for player in self._players.values():
            player.dismiss_pages()

    def _new_player(self, participant: Participant) -> HumanPlayer:
        state, notifier, key = self._state, Notifier(), participant.key()
        scorecard: MatchScorecard | TournamentScorecard
        if isinstance(key, Entrant):
            host = next(t for t in state.tournaments if t.entrants.get(key.entry.name) is key)
            scorecard = TournamentScorecard(host, key, notifier.notify)
        else:
            assert isinstance(key, Player)
            scorecard = MatchScorecard(*state.matches.holder(key.ticket), notifier.notify)
        return HumanPlayer(participant, scorecard, notifier, self._new_renderer(), state.limits)

    def _retire(self, key: object) -> None:
        """One that has played to the end stays a while, for a page that is reloaded."""
        forget = partial(self._players.pop, key)
        if self._players[key].is_over:
            asyncio.get_running_loop().call_later(self._state.limits.abandoned_seconds, forget)
        else:
            forget()
