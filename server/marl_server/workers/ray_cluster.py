"""An existing Ray cluster, and actors on it. Only this file imports Ray, and only when asked to."""

import functools
import importlib.util
import logging
import os
import socket
import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from importlib import metadata
from typing import Any

from marl.errors import ArenaError, InputError
from marl.system import addresses
from marl_server import logs

START_SECONDS = 120.0
"""How long an actor may wait for room on the cluster, and take to start."""
FILES_STAY = "Files do not travel: put it at the same path on every node, or install it there."
_ANSWER_SECONDS, _JOIN_SECONDS = 5.0, 20.0
_CPUS = 0.1
"""What an actor reserves. With a whole CPU, a full cluster could not make up for a lost node."""
_BEFORE_IMPORT = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Or a call after `ray.shutdown` would start a cluster.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # That handler treats SIGTERM as a crash.
}


class ActorLostError(ArenaError):
    """The actor has died, or its node has."""


def join(address: str) -> None:
    """Connect this process to the cluster, for as long as it lives. None is ever started."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address != "auto":
        _require_answer(address)
    if not importlib.util.find_spec("ray"):
        raise InputError("--ray needs the extra `ray`. In the clone, run: pip install '.[ray]'")
    for name, value in _BEFORE_IMPORT.items():
        os.environ.setdefault(name, value)
    import ray

    if not ray.is_initialized():
        _connect(address)
        return
    joined = ray.get_runtime_context().gcs_address
    if address != "auto" and _resolved(joined) != _resolved(address):
        raise InputError(f"this process is on the Ray cluster at {joined}, and can join no other")


def _resolved(address: str) -> tuple[str, int]:
    """The address as Ray resolves it."""
    host, port = addresses.split(address)
    host = own_host() if addresses.is_loopback(address) else host.strip("[]")
    return str(socket.getaddrinfo(host, port)[0][4][0]), port


def _require_answer(address: str) -> None:
    """Fail quickly if nothing listens there. Ray itself would retry for many minutes."""
    try:
        host, port = addresses.split(address)
    except InputError:
        raise InputError(
            f"--ray takes `auto` or the HOST:PORT of a running cluster's head, not {address!r}"
        ) from None
    if why := unreachable(host, port):
        raise InputError(
            f"no Ray cluster answers at {address} ({why}). Start one with `ray start --head`."
        )


def unreachable(host: str, port: int) -> str | None:
    """Why no connection can be made, if none can."""
    try:
        socket.create_connection((host.strip("[]"), port), _ANSWER_SECONDS).close()
    except (OSError, UnicodeError) as error:
        return getattr(error, "strerror", None) or str(error)
    return None


def _connect(address: str) -> None:
    """Runs `ray.init` on a thread, so that it can time out and cannot replace signal handlers."""
    import ray

    # Ray prints a node's loss on standard output, which is for results, with no switch to stop it.
    ray._private.worker.print_to_stdstream = lambda said, **_: logs.event(
        "ray reported", text="\n".join(said["lines"]).partition("\n")[0]
    )
    connected = Future[None]()

    def connect() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            connected.set_result(None)
        except Exception as error:
            connected.set_exception(error)

    threading.Thread(target=connect, daemon=True).start()
    try:
        connected.result(_JOIN_SECONDS)
    except Exception as error:
        why = str(error).strip().partition("\n")[0].rstrip(".") or "it does not let us in"
        raise InputError(
            f"cannot join a Ray cluster at {address}: {why}. This machine must be one of its "
            "nodes, with the same versions of Ray and Python, and its token if it has one."
        ) from None


def own_host() -> str:
    """The address by which the other nodes know this one."""
    import ray

    return str(ray.util.get_node_ip_address())


def hosts() -> set[str]:
    import ray

    return {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}


def gpus(*, free: bool = False) -> float:
    import ray

    return float((ray.available_resources() if free else ray.cluster_resources()).get("GPU", 0))


class ActorBody:
    """The base of the classes that run as Ray actors."""

    @property
    def node(self) -> str:
        import ray

        return f"the Ray node {own_host()} ({ray.get_runtime_context().get_node_id()[:8]})"

    def greet(self, version: str) -> str:
        """Check the version, since calls are pickles of our classes. Returns the node's name."""
        if version != _version():
            raise InputError(f"{self.node} has marl-arena {_version()}, and needs {version}")
        return self.node

    def run(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self, method)(*arguments)
        except ArenaError as error:
            return error  # Raised, it would arrive wrapped in Ray's traceback.


class RayActor:
    """A handle to an `ActorBody` on some node. Ray ends it when this process dies."""

    def __init__(self, kind: type[ActorBody], *arguments: object, gpus: float = 0) -> None:
        remote = _remote(kind)  # type: ignore[arg-type]  # mypy doubts that a class has a hash.
        self._handle = remote.options(num_gpus=gpus).remote(*arguments)

    def greet(self) -> Future[str]:
        """The name of the actor's node, once it has been placed and has started."""
        return self.call("greet", _version())

    def call(self, method: str, *arguments: object) -> Future[Any]:
        """Calls run in order. One that fails raises its own `ArenaError`, or `ActorLostError`."""
        answer = Future[Any]()

        def settle(done: Future[Any]) -> None:
            result = _translated(error) if (error := done.exception()) else done.result()
            with suppress(InvalidStateError):  # Its caller has given up.
                failed = isinstance(result, ArenaError)
                (answer.set_exception if failed else answer.set_result)(result)

        self._handle.run.remote(method, *arguments).future().add_done_callback(settle)
        return answer

    def kill(self) -> None:
        import ray

        if ray.is_initialized():
            ray.kill(self._handle)


@functools.cache
def _remote(kind: type) -> Any:
    import ray

    return ray.remote(num_cpus=_CPUS, scheduling_strategy="SPREAD", enable_task_events=False)(kind)


@functools.cache
def _version() -> str:
    return metadata.version("marl-arena")


def _translated(error: BaseException) -> ArenaError:
    from ray import exceptions

    last_line = str(error).strip().rpartition("\n")[2]
    if getattr(error, "actor_init_failed", False):
        return InputError(
            f"a Ray node cannot run our code ({last_line}). "
            "Install marl-arena on every node, in the Python that runs Ray."
        )
    if isinstance(error, exceptions.RayTaskError):
        return ArenaError(f"a Ray actor failed:\n{error}")
    if isinstance(error, exceptions.OutOfMemoryError):
        return ActorLostError("Ray ended it, because its node ran out of memory")
    return ActorLostError("its Ray actor died, or its node was lost")
