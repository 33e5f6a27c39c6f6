"""`marl envs` and `marl describe`."""

import json as json_module
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument

from marl_arena.cli import options, output

if TYPE_CHECKING:
    from marl.description import EnvDescription
    from marl.learners import Algorithm
    from marl_arena.runs.description import CheckpointSummary, RunDescription
    from marl_arena.runs.provenance import Provenance
    from marl_arena.runs.run import Run


@options.client_flags
def envs(
    glob: Annotated[
        str | None, Argument(metavar="[GLOB]", help="List each id that matches, as in 'ALE/*'.")
    ] = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """List the envs that can be hosted, and what the rest need."""
    from marl.errors import NotFoundError
    from marl.wire.envs import decode_api
    from marl_arena.launch.server import ServerOptions, connect
    from marl_client.services import list_envs

    with connect(ServerOptions.of(flags), {}) as connection:
        rows = [(env.id, decode_api(env.api), env.needs) for env in list_envs(connection)]
    if glob and not (rows := [row for row in rows if fnmatchcase(row[0], glob)]):
        raise NotFoundError(f"no env's id matches {glob!r}. For a part of one, write '*PART*'.")
    if json:
        listed = [{"id": id, "api": api, "needs": needs or None} for id, api, needs in rows]
        output.as_json({"envs": listed})
    else:
        output.table(("env", "api", "needs"), rows if glob else _folded(rows))


def _folded(rows: Sequence[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
    """The rows, with one line for the hundreds of ids that a package adds."""
    from marl.envs.families import FAMILIES
    from marl_server.envs.facts import PACKAGES, unversioned

    prefixes = [*(package.prefix for package in PACKAGES), *(f"{f.name}/" for f in FAMILIES)]
    globs = {prefix: f"{prefix}*" for prefix in prefixes}
    older = {id.partition("NoFrameskip-")[0] for id, _, _ in rows if "NoFrameskip-" in id}

    def family(id: str) -> str:
        if unversioned(id).removesuffix("NoFrameskip") in older:  # ale-py's ids have no prefix.
            return "Atari's *-v0 and *-v4"
        return next((glob for prefix, glob in globs.items() if id.startswith(prefix)), id)

    families = defaultdict(list)
    for id, api, needs in rows:
        families[family(id), api, needs].append(id)
    return [
        (f"{name} ({len(ids):,} ids)" if len(ids) > 1 else ids[0], api, needs)
        for (name, api, needs), ids in families.items()
    ]


@options.client_flags
def describe(
    name: Annotated[str, Argument(metavar="ENV|ALGO|RUN")],
    kw: options.Kw = None,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Show an env's seats and spaces, a learner's settings, or what a run holds."""
    from marl.errors import NotFoundError
    from marl.learners import ALGORITHMS
    from marl_arena.launch.server import ServerOptions, connect
    from marl_arena.runs.run import Run
    from marl_client import services

    if name in ALGORITHMS:
        _show_algorithm(ALGORITHMS[name], json)
        return
    # A run may be named after its env. These flags can only be meant for the env.
    if not (kw or flags["server"]) and (Run.is_named_by(name) or Run.seeds_in(Path(name))):
        _show_run(Run.named_by(name), json)
        return
    host = ServerOptions.of(flags)
    with connect(host, host.factories(name)) as connection:
        try:
            env = services.describe(connection, name, options.values("--kw", kw))
        except NotFoundError as error:
            is_path = Path(name.rpartition("/")[0] or name).is_dir()
            if ":" in name or not is_path or Run.is_named_by(name):
                raise
            raise NotFoundError(f"{error} Nor is it a run: it has no run.json.") from None
    _show_env(env, json)


def _show_algorithm(algorithm: "Algorithm", json: bool) -> None:
    defaults = algorithm.configure({}).model_dump(mode="json")
    meanings = {name: field.description for name, field in algorithm.settings.model_fields.items()}
    if json:
        settings = {
            name: {"default": defaults[name], "meaning": meanings[name]} for name in defaults
        }
        output.as_json({"algo": algorithm.name, "settings": settings})
    else:
        rows = ((name, json_module.dumps(defaults[name]), meanings[name]) for name in defaults)
        output.table(("setting", "default", "meaning"), rows)


def _show_env(env: "EnvDescription", json: bool) -> None:
    from marl.spaces import brief

    seats = {
        name: {
            "observation_space": brief(seat.observation_space),
            "action_space": brief(seat.action_space),
            "masked": seat.masked,
        }
        for name, seat in env.seats.items()
    }
    state = None if env.state_space is None else brief(env.state_space)
    if json:
        facts = {"env": env.id, "kwargs": env.kwargs, "api": env.api, "seats": seats}
        groups = {"roles": env.roles, "sides": env.sides, "sides_known": env.sides_known}
        batching = {"batched": env.batched, "weak_seeds": env.weak_seeds}
        output.as_json(facts | groups | {"state_space": state, "fast": env.fast} | batching)
        return
    print(f"{env.id} ({env.api})")
    rows = ((name, *seat.values()) for name, seat in seats.items())
    output.table(("seat", "observations", "actions", "masked"), rows)
    if any(seat.advisory_mask for seat in env.seats.values()):
        print("masks: only advice, so an action outside one is legal too")
    print(f"roles: {' | '.join(map(' '.join, env.roles))}")
    print(f"sides: {' | '.join(map(' '.join, env.sides))}{'' if env.sides_known else ' (assumed)'}")
    print(f"state: {state or 'none'}")
    if not env.batched:
        print(f"fast form: {'applies' if env.fast else 'does not apply'}")
    elif env.max_copies:
        print(f"batched: its simulators now have {env.max_copies:,} copies")
    else:
        print("batched: it steps all its copies at once")
    if env.weak_seeds:
        print(
            "seeds: it cannot seed one episode, so only the same seed with the same number of "
            "copies and workers gives the same match"
        )


def _show_run(run: "Run", json: bool) -> None:
    from marl_arena.runs import description, groups

    facts = description.describe(run)
    if json:
        output.as_json(facts)
        return
    print(f"{facts.run}: a run on {groups.env_of(run)}\n")
    with run.reading_settings():
        rows = list(_settings(facts))
    output.table(("setting", "value"), rows)
    print()
    if not facts.provenance:
        print("versions and hardware: not recorded")
    elif first := facts.provenance[0].step:
        print(f"up to step {first:,}: not recorded")
    for each in facts.provenance:
        _show_provenance(each)
    print()
    if not facts.checkpoints:
        print("it has no checkpoint yet")
        return
    output.table(
        ("checkpoint", "holds", "score", "episodes", "closing evaluation", "95% interval"),
        map(_checkpoint_row, facts.checkpoints),
    )
    if any(each.score is not None for each in facts.checkpoints):
        print(f"the best is that of step {facts.best:,}")


def _settings(facts: "RunDescription") -> Iterator[tuple[str, str]]:
    """The run's, and then its agents'. Agents whose settings are equal are shown once."""
    from marl_arena.console import listed

    for key, value in facts.settings.items():
        if key == "teams" and not value:
            yield key, "one for each role and side"
        elif key not in ("match", "players"):
            yield key, json_module.dumps(value)
    seats = defaultdict(list)
    for player in facts.settings.get("players", ()):
        seats[player["agent"], json_module.dumps(player["settings"])].append(player["seats"])
    for (agent, settings), held in seats.items():
        yield "agent", f"{agent} in {listed(['+'.join(names) for names in held])}"
        for key, value in json_module.loads(settings).items():
            yield f"  {key}", json_module.dumps(value)


def _show_provenance(made: "Provenance") -> None:
    machine = made.hardware
    parts = [machine.processor, f"{machine.cores} cores", f"{machine.memory / 2**30:.0f} GiB"]
    parts += [*machine.gpus, machine.system]
    parts += [f"OMP_NUM_THREADS={made.omp_num_threads}"] * bool(made.omp_num_threads)
    print(f"from step {made.step:,}:")
    print(f"  versions: {', '.join(f'{name} {number}' for name, number in made.versions.items())}")
    print(f"  hardware: {', '.join(parts)}")
    if not made.local:
        print("  These are the command's. It used a shared server or Ray, where they may differ.")


def _checkpoint_row(checkpoint: "CheckpointSummary") -> tuple[str, ...]:
    score, closing = checkpoint.score, checkpoint.evaluation
    against = " against random" * any(match.random_seats for match in checkpoint.validation)
    played = [*checkpoint.validation[:1], *filter(None, [closing])]
    return (
        f"{checkpoint.step:,}",
        "everything" if checkpoint.whole else "weights",
        "-" if score is None else output.number(score) + against,
        ", ".join(dict.fromkeys(f"{match.episodes:,}" for match in played)) or "-",
        output.number(closing.total.mean) if closing else "-",
        output.interval(closing.total) if closing else "-",
    )
