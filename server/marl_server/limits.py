"""The server's limits, each declared once with its default and meaning."""

import os
from collections.abc import Mapping
from typing import Annotated, Self

import psutil
from pydantic import BaseModel, ByteSize, ConfigDict, Field, ValidationError

from marl.errors import InputError, LimitError, suggestion

_MEMORY = psutil.virtual_memory().total
_MIB, _GIB = 1 << 20, 1 << 30

Count = Annotated[int, Field(ge=1, lt=2**31)]
Seconds = Annotated[float, Field(gt=0, lt=2e6)]  # gRPC counts milliseconds in 31 bits.
Bytes = Annotated[ByteSize, Field(ge=1, lt=2**63)]


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True)

    message_bytes: Bytes = Field(ByteSize(_GIB), description="one message from a client")
    entrant_bytes: Bytes = Field(
        ByteSize(4 * _MIB), description="one message from an entrant, for each copy"
    )
    nesting: Count = Field(16, le=30, description="the levels of an env's arguments or spaces")
    matches: Count = Field(256, description="the matches on the server")
    copies: Count = Field(65_536, description="the copies in a match")
    env_count: Count = Field(10_000, description="a count among an upstream env's arguments")
    workers: Count = Field(128, description="the workers of all matches and private envs")
    streams: Count = Field(4096, description="the open streams of all clients")
    ticket_streams: Count = Field(16, description="the open streams of one ticket")
    table_bytes: Bytes = Field(ByteSize(_MEMORY // 2), description="all tables, when full")
    lesson_bytes: Bytes = Field(
        ByteSize(1536 * _MIB), description="one turn's lessons, or one batch"
    )
    transit_bytes: Bytes = Field(
        ByteSize(_MEMORY // 3), description="all rows on their way into and out of tables"
    )
    results_bytes: Bytes = Field(ByteSize(256 * _MIB), description="the results that a match keeps")
    worker_bytes: Bytes = Field(ByteSize(4 * _GIB), description="the memory of one worker")
    startup_seconds: Seconds = Field(20, description="building one copy of an env")
    step_seconds: Seconds = Field(60, description="a worker's step of all its copies")
    faults: Count = Field(5, description="an env's faults in a row")
    silence_seconds: Seconds = Field(30, description="a client's silence to pings")
    abandoned_seconds: Seconds = Field(
        3600, description="a match, private env or ended tournament that nobody uses"
    )
    save_seconds: Seconds = Field(60, description="the time between saves of tables and matches")

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Self:
        """The defaults, overridden by MARL_LIMITS and then by `given`."""
        pairs = (pair.partition("=") for pair in os.environ.get("MARL_LIMITS", "").split(","))
        values = {name.strip(): value for name, _, value in pairs if name.strip()} | dict(given)
        for name in values.keys() - cls.model_fields.keys():
            raise InputError(f"no limit {name!r}.{suggestion(name, cls.model_fields)}")
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0])
            raise InputError(
                f"the limit {name} cannot be {values[name]!r}: {fault['msg']}"
            ) from None

    def require(self, name: str, amount: float, what: str) -> None:
        """Refuse an amount that is over a limit. `what` begins the sentence that says so."""
        if amount > getattr(self, name):
            raise LimitError(f"{what} {self.beyond(name)}")

    def require_message(self, size: int) -> None:
        self.require("message_bytes", size, "a message is")

    def require_few(self, kwargs: Mapping[str, object]) -> None:
        """Refuse a huge number of agents or objects, before an env spends its time on them."""
        for name, value in kwargs.items():
            if isinstance(value, int) and (name == "N" or name.startswith(("n_", "num_"))):
                self.require("env_count", value, f"the env's argument {name}={value:,} is")

    def require_shallow(self, kwargs: Mapping[str, object]) -> None:
        level, depth = list(kwargs.values()), 0
        while nested := [value for value in level if isinstance(value, list | dict)]:
            level = [v for each in nested for v in (each.values() if type(each) is dict else each)]
            depth += 1
        self.require("nesting", depth, f"the env's arguments nest {depth} deep,")

    def beyond(self, name: str) -> str:
        """The end of an error that names the limit, and how to raise it."""
        value = getattr(self, name)
        shown = value.human_readable() if isinstance(value, ByteSize) else f"{value:.10g}"
        return f"over the limit {name}={shown}. The operator can raise it in MARL_LIMITS."
