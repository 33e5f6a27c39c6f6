"""Keeps a ladder playing, on a thread: enters and retires its bots, and follows its games."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Self

from marl.errors import ArenaError
from marl.ratings.games import Game
from marl.v1 import tournament_pb2 as pb
from marl_arena.ladder.folder import owner_of
from marl_arena.tournaments.entrants import Program
from marl_arena.tournaments.monitor import Monitor
from marl_client.services import TournamentClient


class LadderRunner:
    def __init__(
        self,
        client: TournamentClient,
        monitor: Monitor,
        program_of: Callable[[pb.Entrant], Program],
    ) -> None:
        self._client, self._monitor, self._program_of = client, monitor, program_of
        self._supervised: set[str] = set()
        self._thread = threading.Thread(target=self._run, name="marl-ladder", daemon=True)
        self.stopped = threading.Event()
        self.error: Exception | None = None
        """Why it has stopped, unless it was told to."""
        self.status = pb.Tournament()
        self.games: list[Game] = []
        """It only grows."""

    def entrants(self) -> list[pb.Entrant]:
        return [presence.entrant for presence in self._client.status().entrants]

    def enter(self, entrants: Sequence[pb.Entrant], remove: Collection[str] = ()) -> None:
        """Add those that are new. Retire their owners' other bots, and those of `remove`."""
        names = {entrant.name for entrant in entrants}
        owners = {*map(owner_of, names), *remove}
        theirs = [each.name for each in self.entrants() if owner_of(each.name) in owners]
        retire = [name for name in theirs if name not in names]
        self.status = self._client.update_ladder(add=entrants, retire=retire)

    def fail(self, error: Exception) -> None:
        if not self.stopped.is_set():
            self.error = error
            self.stopped.set()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._monitor)
            self._poll()
            self._owned = stack.pop_all()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._owned:
            self.stopped.set()
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self.stopped.wait(self._monitor.pause):
                self._poll()
        except Exception as error:
            self.fail(error)

    def _poll(self) -> None:
        self.status = status = self._monitor.poll()
        if status.games > len(self.games):
            self.games = self._monitor.games()
        if status.HasField("end"):
            raise ArenaError(status.end.detail)
        for presence in status.entrants:
            name = presence.entrant.name
            plays = presence.needed or presence.connected or not presence.entrant.retired
            if plays and name not in self._supervised:
                self._monitor.add(name, self._program_of(presence.entrant))
                self._supervised.add(name)
            elif not plays and name in self._supervised:
                self._monitor.remove(name)
                self._supervised.remove(name)
