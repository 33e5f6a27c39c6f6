"""Who holds which seats of a match, and who is in a team with whom."""

from collections.abc import Iterable, Sequence

from marl.description import EnvDescription, Names, select_seats
from marl.errors import InputError, TakenError
from marl_server.matches.player import Player


class Roster:
    def __init__(self, env: EnvDescription, teams: Iterable[Iterable[str]]) -> None:
        self._env = env
        self._teams = _complete(env, [select_seats(globs, list(env.seats)) for globs in teams])
        self.players: list[Player] = []
        """In order of their first seats, so that nothing depends on who came first."""

    def admit(self, globs: Sequence[str], *, reserved: bool) -> Player:
        """A new player for the seats that match or, given no globs, for all that are free."""
        taken = {seat for player in self.players for seat in player.seats}
        free = [seat for seat in self._env.seats if seat not in taken]
        names = select_seats(globs, list(self._env.seats)) if globs else free or self._env.seats
        if clash := [name for name in names if name in taken]:
            others = f"Free: {', '.join(free)}." if free else "No seat is free."
            raise TakenError(f"seat {clash[0]} is taken. {others}")
        player = Player({name: self._env.seats[name] for name in names}, reserved)
        self.players.append(player)
        self.players.sort(key=lambda player: player.seats[player.name].index)
        return player

    def vacate(self, player: Player) -> None:
        """Before the first tick: let another client take the player's place."""
        player.send = player.ready = None
        if not player.reserved:
            self.players.remove(player)

    @property
    def all_ready(self) -> bool:
        ready = sum(len(player.seats) for player in self.players if player.ready is not None)
        return ready == len(self._env.seats)

    def team_of(self, player: Player) -> Names:
        return next(team for team in self.teams() if player.name in team)

    def teams(self) -> list[Names]:
        """The match's teams, with those merged that have a player in common."""
        teams = [set(team) for team in self._teams]
        for player in self.players:
            touched = [team for team in teams if not team.isdisjoint(player.seats)]
            teams = [team for team in teams if team not in touched] + [set().union(*touched)]
        ordered = [tuple(seat for seat in self._env.seats if seat in team) for team in teams]
        return sorted(ordered, key=lambda team: self._env.seats[team[0]].index)


def _complete(env: EnvDescription, named: list[Names]) -> list[Names]:
    """The teams that were named and, of the other seats, those of each role on each side."""
    placed: set[str] = set()
    for team in named:
        if twice := placed.intersection(team):
            raise InputError(f"seat {min(twice)} is in two teams")
        placed.update(team)
    rest = [
        tuple(seat for seat in role if seat in side and seat not in placed)
        for role in env.roles
        for side in env.sides
    ]
    return [team for team in named + rest if team]
