"""A program that has run a server on a thread, as it exits."""

import subprocess
import sys

PROGRAM = """
import atexit, threading
from marl_server.server import serve

@atexit.register
def last():
    print([thread.name for thread in threading.enumerate() if thread.name == "marl-server"])
    serve().close()

serve().close()
"""


def test_the_event_loop_ends_before_python_does_and_a_later_handler_can_still_serve():
    """A timer that woke it after that would be a segmentation fault."""
    ended = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60, check=True
    )
    assert (ended.stdout, "Traceback" in ended.stderr) == ("[]\n", False)
