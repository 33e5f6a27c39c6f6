"""A random player, written apart from `marl_client`, with the faults that its arguments name."""

import os
import queue
import sys

import grpc
import numpy as np

from marl import actions, batch
from marl.agent import Decision
from marl.v1 import play_pb2 as pb
from marl.v1.match_pb2_grpc import MatchServiceStub
from marl.wire.envs import decode_seats
from marl.wire.parts import Joiner, split
from marl.wire.play import decode_rows, write_decision

FAULTS = set(sys.argv[1:])
rng = np.random.default_rng(0)


def through_doubles(array):
    exact = array.dtype != np.int64 or array.ndim > 1
    return array if exact else array.astype(float).astype(np.int64)


def answer(turn, seats):
    act = pb.Act(tick=turn.tick)
    for message in turn.rows:
        seat = seats[message.seat]
        if rows := decode_rows(message, seat, None).acting():
            mask = None if "ignores-masks" in FAULTS else rows.mask
            chosen = actions.sample(seat.action_space, len(rows), mask, rng)
            if "doubles" in FAULTS:
                chosen = batch.apply(through_doubles, chosen)
            write_decision(act.actions.add(), Decision(chosen), seat)
    return act


def play(stub):
    """Until the last End, over as many streams as that takes."""
    match = act = None
    while True:
        outbox, joiner = queue.SimpleQueue(), Joiner()
        outbox.put(pb.PlayRequest(join=pb.Join()))
        metadata = [("authorization", f"Bearer {os.environ['MARL_TICKET']}")]
        call = stub.Play(iter(outbox.get, None), metadata=metadata, wait_for_ready=True)
        try:
            for response in filter(None, map(joiner.add, call)):
                if response.HasField("start"):
                    if response.start.match != match or "forgets" in FAULTS:
                        match, act = response.start.match, None
                    seats, reply = decode_seats(response.start.seats), {"ready": pb.Ready()}
                elif response.HasField("turn"):
                    if "silent" in FAULTS:
                        print("thinking it over", flush=True)
                        continue
                    if act is None or act.tick != response.turn.tick:
                        act = answer(response.turn, seats)
                    reply = {"act": act}
                elif response.HasField("save"):
                    reply = {"saved": pb.Saved()}
                elif response.end.more:
                    continue
                else:
                    return
                request = pb.PlayRequest(**reply)
                for part in [request] if "no-parts" in FAULTS else split(request):
                    outbox.put(part)
        except grpc.RpcError:
            pass
        finally:
            outbox.put(None)


with grpc.insecure_channel(os.environ["MARL_SERVER"], [("grpc.enable_http_proxy", 0)]) as channel:
    play(MatchServiceStub(channel))
sys.exit("exit-status" in FAULTS)
