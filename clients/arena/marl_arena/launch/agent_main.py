"""The program of an agent's process. `AgentProcess` passes it one argument, in JSON."""

import json
import math
import os
import socket
import sys
from pathlib import Path

from marl.errors import ArenaError, InputError
from marl.system.references import users_traceback
from marl_arena.agents.builder import AgentBuilder
from marl_arena.agents.names import AgentName
from marl_client.client import open_connection, open_stream
from marl_client.play import EndedEarlyError, play


def main() -> int:
    """Writes the cause of a failure to its own file, since the log also has the agent's output."""
    arguments = json.loads(sys.argv.pop(1))
    name = AgentName(**arguments["agent"])
    if name.kind == "stdio":  # The program may be another version of Python.
        os.environ["PYTHONPATH"] = arguments["pythonpath"]
    build = AgentBuilder(name, trusted=arguments["trusted"], own_process=True)
    try:
        connection = open_connection(None, None)
        connection.patience = math.inf  # The command decides when to give up, and then ends this.
        if local := arguments.get("socket"):
            connection.local = _, inherited = local["key"], socket.socket(fileno=local["fd"])
            inherited.set_inheritable(False)
        stream, join = open_stream(connection, None, [], None)
        device, settings = arguments["device"], arguments["settings"]
        play(stream, join, build, device=device, settings=settings, about=build.about)
    except EndedEarlyError:
        pass
    except Exception as error:
        cause = str(error) if isinstance(error, ArenaError) else "\n" + users_traceback(error)
        print(cause.lstrip(), file=sys.stderr)
        Path(arguments["failure"]).write_text(cause, errors="replace")
        return 2 if isinstance(error, InputError) else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
