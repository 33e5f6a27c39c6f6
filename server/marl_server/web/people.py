"""The people who have taken seats on the page, by what their tickets open."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial

from marl.errors import OutOfOrderError
from marl_server.matches.session import Place
from marl_server.matches.tap import Tap
from marl_server.tournaments.entrant import Entrant
from marl_server.web.camera import Camera
from marl_server.web.holdings import Holdings
from marl_server.web.news import Json
from marl_server.web.person import Person


class People:
    def __init__(self, holdings: Holdings, new_camera: Callable[[], Camera]) -> None:
        self._holdings, self._new_camera = holdings, new_camera
        self._people: dict[object, Person] = {}

    async def views(self, place: Place) -> AsyncGenerator[Json, None]:
        """The first page takes the seat."""
        if (key := place.key()) not in self._people:
            tap, limits = partial(self._find_tap, place), self._holdings.pool.limits
            self._people[key] = person = Person(place, tap, self._new_camera(), limits)
            person.playing.add_done_callback(lambda _: self._people.pop(key))
        async with aclosing(self._people[key].views()) as views:
            async for view in views:
                yield view

    def at(self, place: Place) -> Person:
        if place.key() not in self._people:
            raise OutOfOrderError("no person holds this ticket's seats")
        return self._people[place.key()]

    def close(self) -> None:
        for person in self._people.values():
            person.dismiss_pages()

    def _find_tap(self, place: Place, name: str) -> Tap | None:
        if not isinstance(place, Entrant):
            return next(
                (m.ticks.tap for m in self._holdings.matches if m.settings.name == name), None
            )
        entrant = place.entry.name
        own = (t for t in self._holdings.tournaments if t.entrants.get(entrant) is place)
        bouts = (bout for t in own for bout in t.bouts if entrant in bout.booking.series.entrants)
        return next((bout.ticks.tap for bout in bouts), None)
