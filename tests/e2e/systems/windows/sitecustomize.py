"""With this folder on PYTHONPATH, Python lacks the modules and calls that it lacks on Windows."""

import os
import signal
import socket
import sys
from contextlib import suppress

with suppress(ImportError):  # These have other code for Windows.
    import asyncio  # noqa: F401

    import psutil  # noqa: F401

_MODULES = "fcntl grp pty pwd resource termios tty uvloop"
_NAMES = {
    os: "fork getpgid getuid killpg mkfifo sched_getaffinity setsid sysconf waitid WNOHANG",
    signal: "alarm pthread_kill setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGSTOP",
    socket: "AF_UNIX",
}

sys.modules.update(dict.fromkeys(_MODULES.split()))
for module, names in _NAMES.items():
    for name in names.split():
        vars(module).pop(name, None)
