"""The program of an agent process. `processes.py` starts it with its orders as one argument."""

import json
import sys
from pathlib import Path

from marl.errors import ArenaError, InputError
from marl.references import users_traceback
from marl_arena.building import Builder
from marl_arena.notation import AgentName
from marl_client.client import open_connection, open_stream
from marl_client.play import EndedEarlyError, play


def main() -> int:
    """Leaves the cause of a failure in a file, since the log also has what the agent printed."""
    orders = json.loads(sys.argv.pop(1))
    name = AgentName(**orders["agent"])
    build = Builder(name, rank=orders["rank"], trusted=orders["trusted"], alone=True)
    try:
        stream, join = open_stream(open_connection(None, None), None, [], None)
        device, settings = orders["device"], orders["settings"]
        play(stream, join, build, device=device, settings=settings, about=build.about)
    except EndedEarlyError:
        pass
    except Exception as error:
        cause = str(error) if isinstance(error, ArenaError) else "\n" + users_traceback(error)
        print(cause.lstrip(), file=sys.stderr)
        Path(orders["failure"]).write_text(cause, errors="replace")
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
