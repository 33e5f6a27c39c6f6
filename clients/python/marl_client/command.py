"""What the client's commands share: flags, the reading of values, and exit statuses."""

import argparse
import ast
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from marl.errors import ArenaError, InputError


def connection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--server", metavar="HOST:PORT", help="The server to use; or set MARL_SERVER.")
    add("--ticket", metavar="T", help="The ticket that you were given; or set MARL_TICKET.")
    add("--tls-ca", metavar="FILE", help="Use TLS, and trust this certificate; or set MARL_TLS_CA.")


def typed_value(text: str) -> Any:
    """Read as JSON, or else as Python, or else as text."""
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return text


def run_command(main: Callable[[], None]) -> int:
    """Returns 0 if done, 2 for wrong input, 1 if it failed while running, 130 if interrupted."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its complaints repeat what our errors say.
    for number in (signal.SIGINT, signal.SIGTERM):  # A shell's `&` would have SIGINT ignored.
        signal.signal(number, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        return 130
    except ArenaError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0
