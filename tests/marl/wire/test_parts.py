import pytest

from marl.errors import InputError, LimitError
from marl.v1.play_pb2 import PlayRequest, Saved
from marl.v1.tensor_pb2 import Part
from marl.wire import parts


def message_of(size):
    def holding(count):
        return PlayRequest(saved=Saved(state={"weights": (b"0123456" * count)[:count]}))

    return holding(2 * size - holding(size).ByteSize())


@pytest.mark.parametrize(
    ("size", "count"), [(100, 1), (2**20, 1), (2**20 + 1, 2), (3 * 2**19, 2), (5 * 2**20, 5)]
)
def test_messages_of_any_size_arrive_whole_one_after_another(size, count):
    message, joiner = message_of(size), parts.Joiner()
    for _ in range(2):
        arrived = [joiner.add(piece) for piece in parts.split(message)]
        assert arrived == [None] * (count - 1) + [message]


def test_message_between_parts_is_refused():
    joiner = parts.Joiner()
    joiner.add(PlayRequest(part=Part(data=b"1")))
    with pytest.raises(InputError, match="between the parts"):
        joiner.add(message_of(100))


def test_parts_that_make_no_message_are_refused():
    with pytest.raises(InputError, match="do not make a PlayRequest"):
        parts.Joiner().add(PlayRequest(part=Part(data=b"\xff", last=True)))


def test_parts_cannot_pile_up_without_end(monkeypatch):
    monkeypatch.setattr(parts, "MESSAGE_BYTES", 5)
    joiner, piece = parts.Joiner(), PlayRequest(part=Part(data=b"123"))
    joiner.add(piece)
    with pytest.raises(LimitError):
        joiner.add(piece)
