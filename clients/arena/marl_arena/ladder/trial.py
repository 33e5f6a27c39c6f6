"""A submission's trial: one block against random play, under the ladder's own rules."""

import secrets
import threading
from collections.abc import Callable

from marl.agent import RandomAgent
from marl.errors import ArenaError, InputError
from marl.ratings.games import Forfeit, Game
from marl.v1 import tournament_pb2 as pb
from marl.v1.play_pb2 import End
from marl_arena import console
from marl_arena.ladder.folder import LadderFolder, Upload
from marl_arena.launch.process import log_of
from marl_arena.launch.sandbox import Sandbox
from marl_arena.launch.server import OperatorConnection
from marl_arena.tournaments.entrants import Program
from marl_arena.tournaments.monitor import Monitor
from marl_arena.tournaments.summary import by_entrant
from marl_client.services import TournamentClient

_OPPONENT = "random"
_QUOTED_BYTES = 2_000


class TrialStoppedError(ArenaError):
    """The ladder is stopping, and the trial has no verdict."""


class Trials:
    def __init__(
        self,
        connection: OperatorConnection,
        settings: pb.TournamentSettings,
        program_of: Callable[[pb.Entrant], Program],
        folder: LadderFolder,
        sandbox: Sandbox,
    ) -> None:
        """The connection is to a server without a data folder, so a trial leaves only its log."""
        self._connection, self._settings, self._program_of = connection, settings, program_of
        self._folder, self._sandbox = folder, sandbox
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def play(self, upload: Upload) -> str:
        """Why it is refused, with the end of its log. Empty if it has passed."""
        try:
            return self._play(upload)
        except InputError as error:
            return _not_held(upload, str(error))

    def _play(self, upload: Upload) -> str:
        folder, name, program = self._folder, upload.entrant, self._program_of(upload.message())
        (log := log_of(folder.trial_logs, name)).unlink(missing_ok=True)
        settings = pb.TournamentSettings()
        settings.CopyFrom(self._settings)
        settings.ClearField("seed")  # Its author reads the log, which must tell nothing of ours.
        settings.ladder, settings.blocks, settings.gauntlet, settings.concurrency = (
            False,
            1,
            name,
            1,
        )
        client = TournamentClient(self._connection, f"trial-{secrets.token_hex(8)}")
        client.create(settings, [upload.message(), pb.Entrant(name=_OPPONENT, supervised=True)])
        with Monitor(client, self._connection, folder.trial_logs, self._sandbox) as monitor:
            monitor.add(name, program)
            monitor.add(_OPPONENT, RandomAgent)
            while True:
                status = monitor.poll()
                if (fault := _first_fault(name, monitor.games())) or status.HasField("end"):
                    break
                if self._stopped.wait(monitor.pause):
                    raise TrialStoppedError
        if fault:
            detail = folder.without_paths(fault.detail)
            said = folder.log_text(log, _QUOTED_BYTES)
            quoted = f"\nIts log ends:\n{said}" if said else ""
            return f"it forfeited its trial game ({fault.fault}): {detail}{quoted}"
        finished = status.end.reason == End.REASON_FINISHED
        return "" if finished else _not_held(upload, status.end.detail)


def _not_held(upload: Upload, why: str) -> str:
    """The env's traceback is the host's own."""
    console.say(f"warning: the trial of {upload.entrant} failed: {why}")
    return "its trial game could not be played. Tell the host, who can see why."


def _first_fault(name: str, games: list[Game]) -> Forfeit | None:
    faults = (by_entrant(game.seats, game.forfeits).get(name) for game in games)
    return next(filter(None, faults), None)
