"""Loading what a user names as `file.py:NAME` or `package.module:NAME`.

This runs the user's code, so a reference must never come from a client.
"""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from marl.errors import NotFoundError, suggestion


def absolute(reference: str) -> str:
    """The reference, spelled so that it holds in any folder. A file must exist."""
    source, colon, name = reference.rpartition(":")
    if not source.endswith(".py"):
        return reference
    return f"{_existing(source)}{colon}{name}"


def load(reference: str) -> Any:
    source, _, name = reference.rpartition(":")
    if not source:
        raise NotFoundError(f"{reference!r} is not of the form file.py:NAME or module:NAME")
    module = _load_file(_existing(source)) if source.endswith(".py") else _load_module(source)
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise NotFoundError(f"{source} defines no {name!r}.{suggestion(name, public)}")
    return getattr(module, name)


def users_traceback(error: BaseException) -> str:
    """The traceback of an error in someone else's code, without our frames that led there."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        package = frames.tb_frame.f_globals.get("__package__") or ""
        if package.partition(".")[0] not in _OURS:
            break
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


_OURS = {"marl", "marl_server", "marl_client", "marl_arena", "importlib"}


def _existing(file: str) -> Path:
    path = Path(file).expanduser().absolute()
    if not path.is_file():
        siblings = [str(Path(file).with_name(other.name)) for other in path.parent.glob("*.py")]
        raise NotFoundError(f"no file {file!r}.{suggestion(file, siblings)}")
    return path


def _load_file(path: Path) -> ModuleType:
    # Named by the whole path, so that two `bot.py`, or a `random.py`, replace nothing.
    name = f"file_{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.path.insert(0, str(path.parent))
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _load_module(name: str) -> ModuleType:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    if not all(part.isidentifier() for part in name.split(".")):
        raise NotFoundError(f"{name!r} is neither a module's name nor a .py file")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise NotFoundError(f"no module {name!r} is installed or in {here}") from None
