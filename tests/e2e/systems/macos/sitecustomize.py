"""With this folder on PYTHONPATH, Python lacks what it lacks on macOS, and so do its children."""

import os
import resource
import select
import sys

for name in ("waitid", "sched_getaffinity", "sched_setaffinity", "pidfd_open", "memfd_create"):
    vars(os).pop(name, None)
if hasattr(os, "process_cpu_count"):
    os.process_cpu_count = os.cpu_count
vars(select).pop("epoll", None)
_set_limit = resource.setrlimit


def _setrlimit(which, limits):
    if which in (resource.RLIMIT_DATA, resource.RLIMIT_AS):
        raise ValueError("current limit exceeds maximum limit")
    _set_limit(which, limits)


def _hide_proc(event, arguments):
    """From our code alone: a library has other code for macOS."""
    if event == "open" and str(arguments[0]).startswith("/proc/"):
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals["__name__"].startswith("pathlib"):
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("marl"):
            raise FileNotFoundError(2, "No such file or directory", arguments[0])


resource.setrlimit = _setrlimit
sys.addaudithook(_hide_proc)
