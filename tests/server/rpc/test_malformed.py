"""Whatever a client sends, it gets a status that names the fault, and the server goes on."""

import logging
import math

import pytest
from google.protobuf import message_factory
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import marl_client
from marl.agent import RandomAgent
from marl.errors import OutOfOrderError
from marl.v1 import env_pb2, replay_pb2, tensor_pb2
from marl.v1 import play_pb2 as pb
from marl.wire.envs import encode_env
from marl.wire.tensors import decode_dtype
from marl_client.stream import PlayStream
from tests.server.rpc.calls import METHODS, PLAY, TOKEN, call, create, request_of

NAMED = {
    "ALREADY_EXISTS",
    "FAILED_PRECONDITION",
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
}
WORDS = ("", "m", "t", "*", "[", "agent_0", "a/../b", "\0", "é" * 200, "match.json", "duel")
SCALARS = {
    Field.CPPTYPE_BOOL: st.booleans(),
    Field.CPPTYPE_DOUBLE: st.sampled_from([0, 0.5, 1, -1, 1e308, math.inf, math.nan]),
    Field.CPPTYPE_ENUM: st.integers(0, 13),
    Field.CPPTYPE_INT64: st.sampled_from([0, 1, -1, 2**63 - 1]),
    Field.CPPTYPE_UINT32: st.sampled_from([0, 1, 2, 3, 2**32 - 1]),
    Field.CPPTYPE_UINT64: st.sampled_from([0, 1, 2, 3, 2**63, 2**64 - 1]),
    Field.CPPTYPE_STRING: st.sampled_from(WORDS),
}
KWARGS = ("", "[]", "{", '{"length": 0}', '{"length": "x"}', '{"\\ud800": 1}', "[" * 2000)
ENVS = st.builds(
    env_pb2.Env,
    id=st.sampled_from(["Counter", "Counter", "Turns", "os:system", ""]),
    kwargs_json=st.just("") | st.sampled_from(KWARGS),
)


def examples(count):
    quiet = list(HealthCheck)
    return settings(
        max_examples=count, deadline=None, derandomize=True, suppress_health_check=quiet
    )


@st.composite
def tensors(draw):
    """Half of them have the bytes that their dtype and shape call for."""
    dtype, shape = (
        draw(st.integers(0, 13)),
        draw(st.lists(SCALARS[Field.CPPTYPE_UINT32], max_size=3)),
    )
    fits = 0 < dtype < 13 and math.prod(shape) < 99 and draw(st.booleans())
    size = math.prod(shape) * decode_dtype(dtype).itemsize if fits else draw(st.integers(0, 9))
    return tensor_pb2.Tensor(
        dtype=dtype, shape=shape, data=draw(st.binary(min_size=size, max_size=size))
    )


def messages(descriptor, depth=4):
    """Any message of a type, with any of its fields."""
    if descriptor.name in ("Tensor", "Env"):
        return tensors() if descriptor.name == "Tensor" else ENVS
    fields = {field.name: field for field in descriptor.fields if depth and field.name != "part"}
    values = {name: _field(field, depth) for name, field in fields.items()}
    kind = message_factory.GetMessageClass(descriptor)
    return st.fixed_dictionaries({}, optional=values).map(lambda given: kind(**given))


def _field(field, depth):
    if field.message_type and field.message_type.GetOptions().map_entry:
        key, value = (_field(part, depth) for part in field.message_type.fields)
        return st.dictionaries(key, value, max_size=2)
    if field.message_type:
        one = messages(field.message_type, depth - 1)
    else:
        one = st.binary(max_size=9) if field.type == Field.TYPE_BYTES else SCALARS[field.cpp_type]
    return st.lists(one, max_size=2) if field.is_repeated else one


@pytest.fixture(scope="module")
def limits():
    return {"table_bytes": "10MB", "lesson_bytes": "1MB", "copies": 2, "workers": 8}


@pytest.fixture(autouse=True)
def _the_server_goes_on(server, matches, caplog):
    yield
    assert not [r.exc_text for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    matches.discard("m")
    with marl_client.connect(server.address, token=TOKEN) as client:
        client.create_match("Counter", name="m", episodes=1)
        assert client.play(RandomAgent, "m")


def require_named(status, detail):
    assert status == "OK" or (status in NAMED and len(detail) > 9), (status, detail)


@pytest.mark.parametrize("path", sorted(p for p in METHODS if METHODS[p].name != "Watch"))
def test_any_request_gets_a_status_that_names_its_fault(channel, matches, path):
    @examples(30)
    @given(messages(METHODS[path].input_type))
    def send(request):
        if METHODS[path].name == "Sample":
            request.count %= 5
        require_named(*call(channel, path, [request]))
        for match in matches.all():
            matches.delete(match.settings.name)

    send()


def test_bytes_that_are_no_message_are_named(channel):
    for path, method in METHODS.items():
        status, detail = call(channel, path, [b"\xff\xff"])
        assert (status, method.name in detail) == ("INVALID_ARGUMENT", True), path


@examples(100)
@given(st.lists(tensors(), min_size=1, max_size=2), tensors(), tensors())
def test_any_tensors_are_stored_or_named(channel, columns, ids, values):
    priorities = {"ids": ids, "values": values}
    for method, request in [
        ("CreateTable", {"capacity": 2, "priority_exponent": 1}),
        *(("Remember", {"columns": {"x": column}}) for column in columns),
        ("UpdatePriorities", {"priorities": priorities}),
        ("Sample", {"batch_size": 2}),
        ("DeleteTable", {}),
    ]:
        path = f"/{replay_pb2.DESCRIPTOR.services_by_name['ReplayService'].full_name}/{method}"
        require_named(*call(channel, path, [request_of(path)(name="own", **request)]))


@examples(60)
@given(st.lists(messages(pb.PlayRequest.DESCRIPTOR, 5), max_size=4), st.booleans())
def test_any_messages_in_any_order_get_a_named_status(channel, matches, requests, joined):
    ticket = create(matches, training=True, grace_seconds=0)
    opening = [pb.PlayRequest(join={})] * joined
    require_named(*call(channel, PLAY, opening + requests, ticket))
    assert matches.get("m").end.reason != pb.End.REASON_FAILED
    matches.delete("m")


@examples(60)
@given(messages(pb.TeamTable.DESCRIPTOR), SCALARS[Field.CPPTYPE_DOUBLE])
def test_any_table_is_granted_or_refused_by_name(channel, matches, table, rate):
    ticket, table.capacity = create(matches, training=True), table.capacity or 4
    ready = pb.Ready(lessons=pb.LessonRequest(batch_size=2, rate=rate, table=table))
    requests = [pb.PlayRequest(join={}), pb.PlayRequest(ready=ready)]
    require_named(*call(channel, PLAY, requests, ticket))
    matches.delete("m")


@pytest.mark.parametrize("space", ["box", "discrete", "text", "dict"])
def test_any_action_is_taken_or_rejected_with_a_reason(connection, matches, space):
    stream = PlayStream(connection, create(matches, "Echo", {"space": space}))
    for request in (pb.PlayRequest(join={}), pb.PlayRequest(ready={})):
        stream.send(request)
        latest = stream.receive()

    @examples(60)
    @given(messages(pb.Actions.DESCRIPTOR), st.lists(tensors(), min_size=1, max_size=3))
    def act(actions, action):
        nonlocal latest
        actions.seat = "agent_0"
        actions.action.extend(action[len(actions.action) :])
        stream.send(pb.PlayRequest(act=pb.Act(tick=latest.turn.tick, actions=[actions])))
        if (response := stream.receive()).HasField("turn"):
            latest = response
        else:
            assert "agent_0" in response.rejected.reason

    act()
    assert not matches.get("m").HasField("end")


@pytest.mark.parametrize(
    ("order", "fault"),
    [
        ("ready", "the first message must be Join, not Ready"),
        ("join join", "a Join came after the Join"),
        ("join act", "no turn is open"),
        ("join ready saved", "no Save is open"),
    ],
)
def test_a_message_out_of_order_is_named(connection, matches, order, fault):
    stream = PlayStream(connection, create(matches))
    for kind in order.split():
        stream.send(pb.PlayRequest(**{kind: {}}))
    with pytest.raises(OutOfOrderError, match=fault):
        while True:
            stream.receive()


@examples(40)
@given(st.lists(messages(env_pb2.OpenEnvRequest.DESCRIPTOR), min_size=1, max_size=3))
def test_any_calls_on_a_private_env_are_answered_or_named(channel, requests):
    opening = env_pb2.OpenEnvRequest(open={"env": encode_env("Turns", {}), "api": env_pb2.API_AEC})
    require_named(*call(channel, "/marl.v1.EnvService/OpenEnv", [opening, *requests]))
