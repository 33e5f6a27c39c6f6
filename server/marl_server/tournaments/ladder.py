"""A ladder: a tournament that does not end, and whose entrants come and go while it plays."""

from collections.abc import Sequence
from copy import deepcopy

from marl.errors import InputError, TakenError
from marl.ratings.games import Game
from marl.v1 import tournament_pb2 as pb
from marl_server.tournaments.formats import TournamentFormat
from marl_server.tournaments.plan import active, by_name, new_ticket, require_known
from marl_server.tournaments.scheduler import LadderScheduler
from marl_server.tournaments.tournament import Tournament

MOST_IDLE = 32
"""Supervised entrants that stay connected with nothing to play. Each is a process."""
_BLOCKS_PER_MATCH = 2
"""More are booked than can be played at once, so that their entrants start meanwhile."""


class Ladder(Tournament):
    _scheduler: LadderScheduler

    def update(self, add: Sequence[pb.Entrant], retire: Sequence[str]) -> None:
        """Add and retire entrants. If it is refused, nothing has changed."""
        if self.end:
            raise InputError(f"the ladder has ended, since {self.end.detail}. Resume it.")
        contents, changed = self._contents, self._changes(add, retire)
        if not changed:
            return
        tickets = {name: contents.tickets.get(name) or new_ticket() for name in changed}
        self.store.update_entrants(changed.values(), tickets)
        contents.entrants |= changed
        contents.tickets |= tickets
        for name, entry in changed.items():
            self.entrants.setdefault(name, self._new_entrant(name)).entry = entry
        self._scheduler.set_entrants(active(contents.entrants))
        self._changed.set()

    def status(self) -> pb.Tournament:
        """It has no games left only while it rests, and not between one block and the next."""
        if not self.end:
            self._book()
        status = super().status()
        status.games_left = 0 if self.end else max(status.games_left, len(self._matches))
        return status

    def _changes(self, add: Sequence[pb.Entrant], retire: Sequence[str]) -> dict[str, pb.Entrant]:
        """The entrants that are new or different."""
        format = TournamentFormat.of(self.plan.env, self.settings.format)
        known, changed = self._contents.entrants, {}
        for name, entry in by_name(add).items():
            format.entered(entry.only)
            if name not in known:
                changed[name] = deepcopy(entry)
            elif entry.sha256 != known[name].sha256:
                raise TakenError(f"the ladder has an entrant {name!r} already, with other files")
        for name in retire:
            require_known(name, entries := known | changed)
            if not entries[name].retired:
                changed[name] = deepcopy(entries[name])
                changed[name].retired = True
        return changed

    def _advance(self) -> bool:
        # A match that was cut short has put its game back.
        self._scheduler.take_all_of({n for n in self._needed() if self.entrants[n].entry.retired})
        self._book()
        self._forfeit_the_absent()
        self._start_matches()
        self._release_the_idle()
        return True

    def _book(self) -> None:
        """Each entrant has one block at a time, so that the next is chosen knowing its result."""
        most = _BLOCKS_PER_MATCH * self._concurrency * max(2, len(self._context.sides))
        willing = set(filter(self._is_willing, self.entrants))
        while len(needed := self._needed()) < most and self._scheduler.book(willing - needed):
            self._changed.set()

    def _is_willing(self, name: str) -> bool:
        entrant = self.entrants[name]
        if entrant.withdrawn:  # One that never worked forfeits its way to the bottom.
            return not self._scheduler.matchmaker.has_played(name)
        return entrant.present or entrant.entry.supervised

    def _release_the_idle(self) -> None:
        needed = self._needed()
        idle = [e for name, e in self.entrants.items() if e.present and name not in needed]
        for entrant in idle:
            if entrant.entry.retired:
                entrant.release("it has retired")
        processes = [entrant for entrant in idle if entrant.present and entrant.entry.supervised]
        for entrant in processes[:-MOST_IDLE]:  # The newest play most.
            entrant.release("it is not needed for now")

    def _learn(self, games: list[Game]) -> None:
        self._scheduler.add(games)

    def _is_hopeless(self) -> bool:
        """Never, or one entrant that has found a way to break the env could end the ladder."""
        return False
