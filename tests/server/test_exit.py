"""A program that has run a server on a thread, as it exits."""

import subprocess
import sys

import pytest

# The process lingers after Python has shut down, as it does while torch is unloaded.
PROGRAM = """
import atexit, ctypes
from contextlib import nullcontext
import marl_client
from marl_server.server import _loop, _run, serve

@atexit.register
def last():
    with {in_handler} as served, marl_client.connect(served.address) as client:
        print(client.create_table("t", 10).name)
    _run(set_timer())

async def set_timer():
    _loop().call_later(1.5, print, "woken")

libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.sleep, ctypes.c_void_p(2), None)
server = serve()
{ending}
"""


@pytest.mark.parametrize(
    ("ending", "in_handler"),
    [("server.close()", "serve()"), ("", "nullcontext(server)")],
    ids=["closed", "left open"],
)
def test_an_exit_handler_can_use_a_server_and_no_timer_fires_after_it(ending, in_handler):
    """A timer that woke the event loop then would be a segmentation fault."""
    program = PROGRAM.format(ending=ending, in_handler=in_handler)
    ended = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert (ended.returncode, ended.stdout, "Traceback" in ended.stderr) == (0, "t\n", False)
