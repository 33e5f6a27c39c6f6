"""The options of `marl train`: its flags, which override those in a TOML file."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError

from marl.errors import InputError, suggestion
from marl_arena.agents import names
from marl_arena.launch.server import ServerOptions

_TABLES = ("seat", "group", "kw", "set")


class TrainOptions(ServerOptions):
    """The keywords of `train`, and the keys of a config file.

    A description says what the key must be, where its type cannot.
    """

    env: str | None = None
    algo: str | None = None
    seat: dict[str, str] = Field({}, description='a table of GLOB = "AGENT"')
    group: dict[str, str] = Field({}, description='a table of GLOB = "AGENT"')
    steps: int = 100_000
    team: str | list[str | list[str]] = Field([], description="a list of globs")
    no_share: bool = False
    grant_state: bool = False
    kw: dict[str, Any] = Field({}, description="a table of KEY = VALUE")
    set: dict[str, Any] = Field({}, description="a table of KEY = VALUE")
    device: str | dict[str, str] = Field("auto", description='a device, or a table of GLOB = "D"')
    out: str | None = None
    checkpoint_every: int | None = None
    eval_every: int = 1_000_000
    eval_episodes: int = 100
    max_episode_steps: int | None = None
    copies: int | None = None
    workers: int | None = None
    no_fast: bool = False
    pipeline: bool = False
    seed: int = 0
    seeds: list[int] | None = Field(None, description="a list of whole numbers")
    trust: bool = False

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """If the keywords' `env` is a TOML file, the other keywords override what it says."""
        options = super().of(keywords)
        if not (options.env and options.env.lower().endswith(".toml")):
            return options
        flags = {key: getattr(options, key) for key in options.model_fields_set - {"env"}}
        return cls.model_construct(**_overridden(read(Path(options.env).expanduser()), flags))


def read(path: Path) -> dict[str, Any]:
    """The keys of a config file, validated, with its paths made absolute."""
    try:
        keys = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    _check(keys, path)
    keys["set"] = _flatten(keys.get("set", {}))
    for table in ("kw", "set"):
        keys[table] = {k: None if v == "None" else v for k, v in keys.get(table, {}).items()}
    return _resolve_paths(keys, path.absolute().parent)


def _check(keys: Mapping[str, Any], path: Path) -> None:
    for key in keys:
        if key not in TrainOptions.model_fields:
            hint = suggestion(key, TrainOptions.model_fields)
            raise InputError(f"{path} has the unknown key {key!r}.{hint} Settings go under [set].")
    try:
        TrainOptions.model_validate(keys)
    except ValidationError as error:
        fault = error.errors()[0]
        key = str(fault["loc"][0])
        rule = TrainOptions.model_fields[key].description or fault["msg"].removeprefix(
            "Input should be "
        )
        raise InputError(f"{path}: {key} must be {rule}, not {keys[key]!r}") from None
    if "env" not in keys:
        raise InputError(f'{path} names no env. Above its tables, add env = "CartPole-v1" or such.')


def _flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """TOML reads `agent_0.lr` as a table within the table."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        inner = isinstance(value, dict)
        flat |= {f"{key}.{name}": each for name, each in value.items()} if inner else {key: value}
    return flat


def _resolve_paths(keys: dict[str, Any], folder: Path) -> dict[str, Any]:
    def within(path: str) -> str:
        return str(folder / Path(path).expanduser())

    def code(reference: str) -> str:
        return within(reference) if reference.rpartition(":")[0].endswith(".py") else reference

    keys["env"] = code(keys["env"])
    for key in keys.keys() & {"out", "token_file", "tls_ca", "tls_cert", "tls_key"}:
        keys[key] = within(keys[key])
    for table in keys.keys() & {"seat", "group"}:
        keys[table] = {
            glob: within(agent) if names.is_path(agent, folder) else agent
            for glob, agent in keys[table].items()
        }
    for scoped, value in keys["set"].items():
        resolve = {"network": code, "init": within}.get(scoped.rpartition(".")[2])
        if resolve and isinstance(value, str):
            keys["set"][scoped] = resolve(value)
    return keys


def _overridden(keys: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag replaces its key, or its entry of a table, and whatever else would contradict it."""
    for flag, opposite in (("team", "no_share"), ("no_share", "team"), ("server", "listen")):
        if flags.get(flag):
            keys.pop(opposite, None)
    for flag, opposite in (("seed", "seeds"), ("seeds", "seed")):
        if flag in flags:
            keys.pop(opposite, None)
    seated = {*flags.get("seat", ()), *flags.get("group", ())}
    for table in ("seat", "group"):
        keys[table] = {k: v for k, v in keys.get(table, {}).items() if k not in seated}
    for_all = flags.get("set", {})
    keys["set"] = {k: v for k, v in keys["set"].items() if k.rpartition(".")[2] not in for_all}
    return {**keys, **flags, **{name: {**keys[name], **flags.get(name, {})} for name in _TABLES}}
