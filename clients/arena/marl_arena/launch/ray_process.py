"""Runs an agent's process on a Ray cluster, with a share of a GPU.

An actor on the node starts the process, and reports its state and its output.
"""

import math
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from pathlib import Path

from marl.errors import ArenaError, InputError, NotFoundError
from marl.system import addresses, references
from marl.v1.match_pb2 import MatchSettings
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch.process import AgentProcess, Process, ProcessState, log_of
from marl_arena.launch.server import OperatorConnection
from marl_arena.runs.run import Run
from marl_server.workers import ray_cluster
from marl_server.workers.ray_cluster import ActorBody, ActorLostError, RayActor

_POLL_SECONDS = 0.25
_LAST_POLL_SECONDS = 2.0
_CHUNK_BYTES = 1 << 20
_WHOLE = 10_000
"""Ray counts a GPU in ten-thousandths."""
_GRACE_SECONDS = ray_cluster.START_SECONDS + 60
"""The time in which Ray must notice that a learner's node is lost, and start it on another."""


class RayProcess(Process):
    """An agent's process on a Ray node. A thread polls it, and copies its log here."""

    def __init__(
        self,
        spec: AgentSpec,
        server: str,
        ticket: str,
        logs: Path,
        gpus: float,
        tls_ca: Path | None,
    ) -> None:
        super().__init__(spec.label, log_of(logs, spec.seats[0]))
        logs.mkdir(parents=True, exist_ok=True)
        # A GPU that the user asked for is required. With "auto", the CPU will do.
        device = "cuda" if spec.gpus else "auto" if gpus else "cpu"
        arguments = replace(spec, device=device), server, ticket, tls_ca and tls_ca.read_bytes()
        self._gpus, self._state = gpus, ProcessState()
        self._lost: ArenaError | None = None
        self._actor = RayActor(_Launcher, gpus=gpus)
        self._killed, self._finished = threading.Event(), threading.Event()
        threading.Thread(target=self._follow, args=arguments, daemon=True).start()

    def state(self) -> ProcessState:
        return self._state

    def exited(self, within: float = 0.0) -> bool:
        return self._finished.wait(within)

    def cause(self) -> ArenaError:
        return self._lost or super().cause()

    def kill(self) -> None:
        self._killed.set()
        self._finished.wait(_LAST_POLL_SECONDS)
        self._actor.kill()

    def _follow(self, *arguments: object) -> None:
        try:
            try:
                self._await_node()
            except ActorLostError:  # Ray may have tried a node whose loss it had yet to notice.
                if self._killed.is_set():
                    raise
                self._actor.kill()
                self._actor = RayActor(_Launcher, gpus=self._gpus)
                self._await_node()
            self._actor.call("launch", *arguments).result()
            while self._state.code is None and not self._killed.is_set():
                self._killed.wait(_POLL_SECONDS)
                self._poll()
        except ActorLostError as error:
            self._lost = ArenaError(f"{self.who} is gone: {error}")
            self._state = ProcessState(-signal.SIGKILL)
        except Exception as error:
            self._state = ProcessState(2 if isinstance(error, InputError) else 1, error=str(error))
        finally:
            self._finished.set()

    def _await_node(self) -> None:
        share = f"{self._gpus:g} of a GPU" if self._gpus else "no GPU"
        try:
            node = self._actor.greet().result(ray_cluster.START_SECONDS)
        except TimeoutError:
            raise ArenaError(
                f"the Ray cluster found no room for it, with {share}, in "
                f"{ray_cluster.START_SECONDS:.0f} s. `ray status` shows what is in use."
            ) from None
        self.who += f" on {node}"
        self._append(f"[placed on {node}, with {share}]\n".encode())

    def _poll(self) -> None:
        more = True
        while more:
            state, printed = self._actor.call("poll").result()
            self._append(printed)
            more = len(printed) == _CHUNK_BYTES
        self._state = state

    def _append(self, printed: bytes) -> None:
        with self._log.open("ab") as log:
            log.write(printed)


class _Launcher(ActorBody):
    """The actor. The agent is its child, so it sees Ray's choice of GPU and dies with it."""

    def launch(self, spec: AgentSpec, server: str, ticket: str, certificate: bytes | None) -> None:
        _require_files(spec)
        if why := ray_cluster.unreachable(*addresses.split(server)):
            raise InputError(
                f"it cannot reach the server at {server} ({why}). "
                "Give --listen an address and a port that the nodes can reach."
            )
        tempfile.tempdir = tempfile.mkdtemp(prefix="marl-")
        self._cleaner = _cleaner(folder := Path(tempfile.tempdir))
        tls_ca = None
        if certificate:
            (tls_ca := folder / "ca.pem").write_bytes(certificate)
        self._process = AgentProcess(spec, server, ticket, folder, threads=1, tls_ca=tls_ca)
        self._log = log_of(folder, spec.seats[0]).open("rb")

    def poll(self) -> tuple[ProcessState, bytes]:
        """Its state, and more of what it has printed."""
        return self._process.state(), self._log.read(_CHUNK_BYTES)


def _require_files(spec: AgentSpec) -> None:
    try:
        for reference in (spec.agent.target, spec.settings.get("network")):
            if isinstance(reference, str):
                references.absolute(reference)
        if init := spec.settings.get("init"):
            Run.checkpoint_named_by(init)
    except InputError as error:
        raise NotFoundError(f"{error}\n{ray_cluster.FILES_STAY}") from None


def _cleaner(folder: Path) -> subprocess.Popen[bytes]:
    """A shell that removes the folder when we die. It detaches, or Ray would kill it too."""
    script = 'exec 3<&0; (read -r _ <&3; rm -rf -- "$0") &'
    shell = subprocess.Popen(
        ["/bin/sh", "-c", script, folder], stdin=subprocess.PIPE, start_new_session=True
    )
    shell.wait()
    return shell


def check_cluster(
    connection: OperatorConnection, settings: MatchSettings, specs: Sequence[AgentSpec]
) -> None:
    """Refuse what the cluster, as it is now, could never run, and allow for its delays."""
    if on_ray := [spec for spec in specs if spec.on_ray]:
        settings.grace_seconds = _GRACE_SECONDS
        require_reachable(connection.public, ray_cluster.hosts() - {ray_cluster.own_host()})
        require_room([spec.gpus or 0 for spec in on_ray], int(ray_cluster.gpus()))


def require_room(shares: Sequence[float], present: int) -> None:
    if (needed := gpus_needed(shares)) > present:
        asked = round(sum(shares), 4)
        apart = f", which take {needed} since a share cannot span two" if asked <= present else ""
        raise InputError(
            f"the learners ask for {asked:g} GPUs in all{apart}, and the Ray cluster has "
            f"{present}. Give --device a smaller share, or cpu."
        )


def gpus_needed(shares: Iterable[float]) -> int:
    """The GPUs that hold these shares, if the largest go first, each where it fits most tightly."""
    rooms: list[int] = []
    for share in sorted((round(share * _WHOLE) for share in shares if share), reverse=True):
        room = min((room for room in rooms if room >= share), default=_WHOLE)
        if room < _WHOLE:
            rooms.remove(room)
        rooms.append(room - share)
    return len(rooms)


def require_reachable(server: str, other_hosts: Set[str]) -> None:
    distant = [host for host in other_hosts if not addresses.is_loopback(f"{host}:0")]
    if distant and addresses.is_loopback(server):
        raise InputError(
            f"a learner on the Ray node {min(distant)} could not reach a server on {server}. "
            "Add --listen 0.0.0.0:0, or an address of this machine that the nodes can reach."
        )


def server_address(connection: OperatorConnection) -> str:
    """Nodes may not know this machine's name, so that is used only where a certificate needs it."""
    host, port = addresses.split(connection.public)
    if host != socket.gethostname() or connection.public_ca:
        return connection.public
    own = ray_cluster.own_host()
    return f"[{own}]:{port}" if ":" in own else f"{own}:{port}"


def gpu_shares(specs: Sequence[AgentSpec], free: float) -> list[float]:
    """Each player's share of a GPU. Learners on "auto" divide what the others leave free."""
    automatic = [spec.gpus is None and spec.agent.kind == "learner" for spec in specs]
    spare = math.floor(free) - gpus_needed(spec.gpus or 0 for spec in specs)
    sharing = math.ceil(sum(automatic) / spare) if spare > 0 else 0  # A share cannot span two GPUs.
    even = _WHOLE // sharing / _WHOLE if sharing else 0
    return [even if auto else e.gpus or 0 for e, auto in zip(specs, automatic, strict=True)]
