"""The Python client against the messages that every client is tested on."""

import json

import numpy as np

from marl import spaces
from marl.agent import Agent
from marl.v1 import play_pb2 as pb
from marl.wire.parts import Joiner
from marl_client.play import play
from tests.golden import write


def response(name):
    return pb.PlayResponse.FromString((write.FOLDER / f"{name}.binpb").read_bytes())


def expected(name):
    return json.loads((write.FOLDER / f"{name}.json").read_bytes())


def as_json(value):
    return json.loads(json.dumps(value))


def array(tensor):
    if "text" in tensor:
        return np.array(tensor["text"])
    return np.array(tensor["values"], tensor["dtype"]).reshape(tensor["shape"])


def test_the_files_are_what_the_script_writes():
    on_disk = [*write.FOLDER.glob("*.binpb"), *write.FOLDER.glob("*.json")]
    assert {path.name: path.read_bytes() for path in on_disk} == write.files()


def test_the_parts_make_the_turn():
    joiner = Joiner()
    joined = [joiner.add(response(f"turn.part{index}")) for index in range(3)]
    assert joined == [None, None, response("turn")]


class Script:
    """A stream on which the server has said everything already."""

    def __init__(self, *responses):
        self.receive, self.sent = iter(responses).__next__, []
        self.send = self.sent.append

    def close(self):
        pass


class Golden(Agent):
    """Plays the actions of act.json, and keeps what it is given."""

    def __init__(self, setup):
        super().__init__(setup)
        self.learnt = []

    def load(self, state):
        self.state = state

    def act(self, rows):
        (entry,) = (entry for entry in expected("act")["actions"] if entry["seat"] == rows.seat)
        return spaces.nest(self.setup.seats[rows.seat].action_space, map(array, entry["action"]))

    def learn(self, lesson):
        self.learnt.append(lesson)


class Observer:
    def on_rows(self, step, rows):
        self.rows = rows

    on_start = on_progress = lambda *_: None


def test_the_play_loop_reads_the_golden_values_and_sends_the_golden_act():
    end = pb.PlayResponse(end=pb.End(reason=pb.End.REASON_FINISHED))
    stream, observer = Script(response("start"), response("turn"), end), Observer()
    agent = play(stream, pb.Join(), Golden, device="cpu", settings={}, about={}, observer=observer)

    start, turn, seats = expected("start"), expected("turn"), agent.setup.seats.values()
    assert as_json(list(map(write.seat_json, seats))) == start["seats"]
    assert agent.setup.steps == int(start["steps"])
    assert {name: data.hex() for name, data in agent.state.items()} == start["state"]
    assert as_json(list(map(write.rows_json, observer.rows, seats))) == turn["rows"]
    assert stream.sent[-1].SerializeToString() == (write.FOLDER / "act.binpb").read_bytes()

    lessons = turn["lessons"]
    assert len(agent.learnt) == lessons["count"]
    for name, column in lessons["columns"].items():
        given = np.concatenate([getattr(lesson.transitions, name) for lesson in agent.learnt])
        assert as_json(write.tensor(given)) == column
    target = agent.learnt[0].shared["teammate"]["target"]
    assert as_json(write.tensor(target)) == turn["shared"][0]["tensors"]["target"]
