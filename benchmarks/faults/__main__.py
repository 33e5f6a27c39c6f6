"""Injects faults into a training match and a tournament, and checks that nothing is lost.

Both play on one server. After each fault they must get going again, and then the next one comes.
The seed decides the faults and their order; where each strikes depends on timing too.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.faults.audits import TournamentAudit, TrainingAudit
from benchmarks.faults.stage import PATIENCE_SECONDS, Player, Server, freeze, kill
from marl_arena.checks.client_under_test import Relay
from marl_arena.cli import output
from marl_client.client import open_connection

FAULTS = (
    *["cut connection"] * 8,
    *["killed player", "frozen player", "killed worker", "frozen worker", "frozen server"] * 2,
    *["killed server"] * 2,
)
"""These are shuffled and injected, again and again."""
_ROUND = 100
"""The faults on one data folder. Checking costs more as a match grows."""
_LONG_FREEZES = 0.2
_STUCK_SECONDS = 120.0


class Round:
    def __init__(self, stack: ExitStack, folder: Path, rng: random.Random) -> None:
        self._rng = rng
        self._server = server = stack.enter_context(closing(Server(folder)))
        self._relay = stack.enter_context(closing(Relay(server.port)))
        connection = open_connection(self._relay.address, None)
        stack.callback(connection.channel.close)
        self.training = TrainingAudit(connection, rng.getrandbits(32))
        self.tournament = TournamentAudit(connection, rng.getrandbits(32))
        self._players = {
            name: stack.enter_context(closing(Player(bot, ticket, server.port, folder / name)))
            for bot, audit in (("Learner", self.training), ("lowest", self.tournament))
            for name, ticket in audit.tickets.items()
        }
        self._wait_for_recovery()

    def inject(self, fault: str) -> Iterator[str]:
        """The promises that the fault breaks."""
        rng, server = self._rng, self._server
        name, place = rng.choice(list(self._players)), rng.random()
        is_long = rng.random() < _LONG_FREEZES
        seconds = PATIENCE_SECONDS * (rng.uniform(1, 1.5) if is_long else rng.uniform(0, 0.1))
        player, workers = self._players[name], server.workers()
        worker = workers[int(place * len(workers))]
        self.tournament.at_fault = name if fault.endswith("player") else None
        match fault:
            case "cut connection":  # Now and then the operator's.
                (self._relay if place < 0.1 else player.relay).cut()
            case "killed player":
                kill(player.process)
                player.start()
            case "killed worker":
                kill(worker)
            case "killed server":
                yield from self.training.violations()
                time.sleep(place)  # So that there is play to lose, or a snapshot to tear.
                kill(server.process)
                server.start()
            case _:
                frozen = {"player": player.process, "worker": worker, "server": server.process}
                freeze(frozen[fault.removeprefix("frozen ")], seconds)
        self._wait_for_recovery()
        if fault == "killed server":
            yield from self.violations()

    def violations(self) -> Iterator[str]:
        yield from self.training.violations()
        yield from self.tournament.violations()

    def _wait_for_recovery(self) -> None:
        audits, deadline = (self.training, self.tournament), time.monotonic() + _STUCK_SECONDS
        for audit in audits:
            audit.mark()
        while not all(audit.has_recovered() for audit in audits):
            for name, player in self._players.items():
                if player.process.poll() is not None:
                    raise RuntimeError(f"the player {name} has given up")
            if time.monotonic() > deadline:
                raise RuntimeError(f"play has been stuck for {_STUCK_SECONDS:g} s")
            time.sleep(0.05)


def schedule(count: int, rng: random.Random) -> list[str]:
    decks = (rng.sample(FAULTS, len(FAULTS)) for _ in range(count // len(FAULTS) + 1))
    return [fault for deck in decks for fault in deck][:count]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=1_000, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    options, began = parser.parse_args(), time.monotonic()
    faults = schedule(options.faults, rng := random.Random(options.seed))
    totals, violations = Counter[str](), list[str]()
    for first in range(0, len(faults), _ROUND):
        folder = Path(tempfile.mkdtemp(prefix="marl-faults-"))
        print(f"from fault {first:,}, in {folder}", file=sys.stderr)
        with ExitStack() as stack:
            played, found = Round(stack, folder, rng), list[str]()
            for number, fault in enumerate(faults[first : first + _ROUND], first):
                found += [f"by fault {number}, {fault}: {text}" for text in played.inject(fault)]
            found += played.violations()
        totals["games"] += len(played.tournament.games)
        totals["forfeits"] += played.tournament.forfeits
        totals["rows"] += len(played.training.rows)
        violations += found
        print(*found, sep="\n", end="\n" * bool(found), file=sys.stderr)
        if not found:  # Or else its logs are wanted.
            shutil.rmtree(folder)
    totals["violations"], totals["seconds"] = len(violations), round(time.monotonic() - began)
    counts = [*sorted(Counter(faults).items()), *totals.items()]
    output.table(("what", "count"), ((name, f"{count:,}") for name, count in counts))
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
