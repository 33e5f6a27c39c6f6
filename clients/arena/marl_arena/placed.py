"""An agent's process on a node of a Ray cluster. An actor starts it there, and reports on it."""

import signal
import subprocess
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

from marl import addresses, references
from marl.errors import ArenaError, InputError, NotFoundError
from marl_arena.lineup import Entry
from marl_arena.processes import AgentProcess, Process, State, log_of
from marl_arena.runs.run import Run
from marl_server.workers import cluster
from marl_server.workers.cluster import Actor, ActorLostError, Resident

_LOOK_SECONDS = 0.25
_LAST_LOOK_SECONDS = 2.0
_CHUNK_BYTES = 1 << 20


class PlacedProcess(Process):
    """A thread follows it, and copies its log to this machine."""

    def __init__(
        self, entry: Entry, server: str, ticket: str, logs: Path, gpus: float, tls_ca: Path | None
    ) -> None:
        super().__init__(entry, logs)
        # A share that was asked for must be found. One that "auto" was dealt need not be.
        device = "cuda" if entry.gpus else "auto" if gpus else "cpu"
        orders = replace(entry, device=device), server, ticket, tls_ca and tls_ca.read_bytes()
        self._gpus, self._state = gpus, State()
        self._lost: ArenaError | None = None
        self._actor = Actor(_Launcher, gpus=gpus)
        self._unwanted, self._over = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, args=orders, daemon=True).start()

    def state(self) -> State:
        return self._state

    def exited(self, within: float = 0.0) -> bool:
        return self._over.wait(within)

    def cause(self) -> ArenaError:
        return self._lost or super().cause()

    def kill(self) -> None:
        self._unwanted.set()
        self._over.wait(_LAST_LOOK_SECONDS)
        self._actor.kill()

    def _follow(self, *orders: object) -> None:
        try:
            try:
                self._await_node()
            except ActorLostError:  # Ray may have tried a node whose loss it had yet to notice.
                if self._unwanted.is_set():
                    raise
                self._actor.kill()
                self._actor = Actor(_Launcher, gpus=self._gpus)
                self._await_node()
            self._actor.call("launch", *orders).result()
            while self._state.code is None and not self._unwanted.is_set():
                self._unwanted.wait(_LOOK_SECONDS)
                self._look()
        except ActorLostError as error:
            self._lost = ArenaError(f"{self.who} is gone: {error}")
            self._state = State(-signal.SIGKILL)
        except Exception as error:
            self._state = State(2 if isinstance(error, InputError) else 1, said=str(error))
        finally:
            self._over.set()

    def _await_node(self) -> None:
        share = f"{self._gpus:g} of a GPU" if self._gpus else "no GPU"
        try:
            node = self._actor.greet().result(cluster.START_SECONDS)
        except TimeoutError:
            raise ArenaError(
                f"the Ray cluster found no room for it, with {share}, in "
                f"{cluster.START_SECONDS:.0f} s. `ray status` shows what is in use."
            ) from None
        self.who += f" on {node}"
        self._append(f"[placed on {node}, with {share}]\n".encode())

    def _look(self) -> None:
        more = True
        while more:
            state, printed = self._actor.call("look").result()
            self._append(printed)
            more = len(printed) == _CHUNK_BYTES
        self._state = state

    def _append(self, printed: bytes) -> None:
        with self._log.open("ab") as log:
            log.write(printed)


class _Launcher(Resident):
    """The agent is its child: so it sees the GPU that Ray chose, and dies with the actor."""

    def launch(self, entry: Entry, server: str, ticket: str, certificate: bytes | None) -> None:
        _require_files(entry)
        if why := cluster.unreachable(*addresses.split(server)):
            raise InputError(
                f"it cannot reach the server at {server} ({why}). "
                "Give --listen an address and a port that the nodes can reach."
            )
        tempfile.tempdir = tempfile.mkdtemp(prefix="marl-")
        self._sweeper = _sweeper(folder := Path(tempfile.tempdir))
        tls_ca = None
        if certificate:
            (tls_ca := folder / "ca.pem").write_bytes(certificate)
        self._process = AgentProcess(
            entry, server, ticket, folder, rank=0, threads=1, tls_ca=tls_ca
        )
        self._log = log_of(folder, entry.seats[0]).open("rb")

    def look(self) -> tuple[State, bytes]:
        """Its state, and more of what it has printed."""
        return self._process.state(), self._log.read(_CHUNK_BYTES)


def _require_files(entry: Entry) -> None:
    try:
        for reference in (entry.agent.target, entry.settings.get("network")):
            if isinstance(reference, str):
                references.absolute(reference)
        if init := entry.settings.get("init"):
            Run.checkpoint_named_by(init)
    except InputError as error:
        raise NotFoundError(f"{error}\n{cluster.FILES_STAY}") from None


def _sweeper(folder: Path) -> subprocess.Popen[bytes]:
    """Removes the folder once we are dead. It is an orphan, since Ray kills an actor's children."""
    script = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'
    shell = subprocess.Popen(
        ["/bin/sh", "-c", script, folder], stdin=subprocess.PIPE, start_new_session=True
    )
    shell.wait()
    return shell
