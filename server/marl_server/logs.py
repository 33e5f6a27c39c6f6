"""The server's log: events with named fields, and their form as lines of JSON.

No secret is ever a field.
"""

import json
import logging
from datetime import UTC, datetime

from marl.v1.play_pb2 import End

_log = logging.getLogger("marl_server")


def event(name: str, **fields: object) -> None:
    _log.info(name, extra={"fields": fields})


def ended(kind: str, name: str, end: End) -> None:
    """Log the end of a "match" or a "tournament"."""
    reason = End.Reason.Name(end.reason).removeprefix("REASON_").lower()
    event(f"{kind} ended", **{kind: name}, reason=reason, detail=end.detail)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
