"""A Gymnasium env behind dm_env_rpc: the client and, when run as a program, the server."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import gymnasium
from dm_env_rpc.v1 import connection, dm_env_adaptor, dm_env_rpc_pb2_grpc, tensor_utils
from dm_env_rpc.v1 import dm_env_rpc_pb2 as pb

from benchmarks.speed.work.servers import listening
from benchmarks.speed.work.timing import per_second

_ACTION = 1
_OBSERVATION, _REWARD = 1, 2


def steps(env_id: str, seconds: float) -> float:
    """Steps a second. An episode's first observation costs a request, and is not a step."""
    actions = gymnasium.make(env_id).action_space
    with (
        listening(sys.executable, "-m", __name__, env_id) as (address, _),
        grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel,
        connection.Connection(channel) as stream,
    ):
        env, _ = dm_env_adaptor.create_and_join_world(stream, {}, {})

        def play() -> Iterator[int]:
            while True:
                yield int(not env.step({"action": actions.sample()}).first())

        return per_second(play(), seconds)


class Environment(dm_env_rpc_pb2_grpc.EnvironmentServicer):
    """The least that the protocol needs, for discrete actions and float32 observations."""

    def __init__(self, env_id: str) -> None:
        self._env = gymnasium.make(env_id)
        self._running = False

    def Process(
        self, requests: Iterator[pb.EnvironmentRequest], context: grpc.ServicerContext
    ) -> Iterator[pb.EnvironmentResponse]:
        for request in requests:
            match request.WhichOneof("payload"):
                case "step":
                    yield pb.EnvironmentResponse(step=self._step(request.step))
                case "create_world":
                    yield pb.EnvironmentResponse(create_world={"world_name": "world"})
                case "join_world":
                    yield pb.EnvironmentResponse(join_world={"specs": self._specs()})
                case other:
                    context.abort(grpc.StatusCode.UNIMPLEMENTED, f"{other} is not served")

    def _specs(self) -> pb.ActionObservationSpecs:
        shape = self._env.observation_space.shape
        return pb.ActionObservationSpecs(
            actions={_ACTION: pb.TensorSpec(name="action", dtype=pb.INT64)},
            observations={
                _OBSERVATION: pb.TensorSpec(name="observation", dtype=pb.FLOAT, shape=shape),
                _REWARD: pb.TensorSpec(name="reward", dtype=pb.DOUBLE),
            },
        )

    def _step(self, request: pb.StepRequest) -> pb.StepResponse:
        if self._running:
            action = tensor_utils.unpack_tensor(request.actions[_ACTION])
            observation, reward, terminated, truncated, _ = self._env.step(action)
            self._running = not (terminated or truncated)
        else:
            observation, _ = self._env.reset()
            reward, self._running = 0.0, True
        return pb.StepResponse(
            state=pb.RUNNING if self._running else pb.TERMINATED,
            observations={
                _OBSERVATION: tensor_utils.pack_tensor(observation),
                _REWARD: tensor_utils.pack_tensor(reward),
            },
        )


def _serve(env_id: str) -> None:
    server = grpc.server(ThreadPoolExecutor(max_workers=1))
    dm_env_rpc_pb2_grpc.add_EnvironmentServicer_to_server(Environment(env_id), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"listening on 127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    _serve(sys.argv[1])
