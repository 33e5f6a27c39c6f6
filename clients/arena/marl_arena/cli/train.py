"""`marl train` and `marl compare`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import marl_arena
from marl_arena.cli import options, output


@options.all_server_flags
def train(
    env: Annotated[
        str | None,
        Argument(
            metavar="ENV|CONFIG.toml",
            help="An id from `marl envs`, MODULE:FACTORY or file.py:FACTORY; or a file of flags.",
        ),
    ] = None,
    resume: Annotated[
        Path | None,
        Option(metavar="RUN", help="Go on from this run's last checkpoint; or the OUT of --seeds."),
    ] = None,
    algo: Annotated[
        str | None, Option(metavar="A", help="A new learner in each seat that is not named.")
    ] = None,
    seat: options.Seat = None,
    group: options.Group = None,
    steps: Annotated[
        int | None,
        Option(metavar="N", help="Steps over all copies, in all; by default 100,000."),
    ] = None,
    team: options.Team = None,
    no_share: Annotated[bool, Option("--no-share", help="A table for each learner.")] = False,
    grant_state: Annotated[
        bool, Option("--grant-state", help="Give your own learners the env's global state.")
    ] = False,
    kw: options.Kw = None,
    max_episode_steps: options.MaxEpisodeSteps = None,
    set: options.Set = None,
    device: options.Device = None,
    out: options.Out = None,
    checkpoint_every: options.CheckpointEvery = None,
    eval_every: Annotated[
        int | None,
        Option(metavar="STEPS", help="To find RUN@best; by default 1,000,000. 0 for never."),
    ] = None,
    eval_episodes: Annotated[
        int | None,
        Option(metavar="N", help="Episodes in each evaluation; by default 100. 0 for none."),
    ] = None,
    copies: options.Copies = None,
    workers: options.Workers = None,
    no_fast: options.NoFast = False,
    pipeline: options.Pipeline = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Decides the episodes and the agents' own seeds.")
    ] = None,
    seeds: Annotated[
        str | None, Option(metavar="N,N,...", help="A run for each seed, in OUT/seed-N.")
    ] = None,
    trust: options.Trust = False,
    json: options.Json = False,
    **flags: Any,
) -> None:
    """Train agents, each in a process of its own, and keep the run."""
    from marl_arena.training.seeds import PartialError

    # What was not given is None, and so leaves a config's value, or a resumed run's, alone.
    run = partial(
        marl_arena.train,
        env,
        resume=resume,
        algo=algo,
        seat=options.pairs("--seat", seat) or None,
        group=options.pairs("--group", group) or None,
        steps=steps,
        team=team or None,
        no_share=no_share or None,
        grant_state=grant_state or None,
        kw=options.values("--kw", kw) or None,
        max_episode_steps=max_episode_steps,
        set=options.values("--set", set) or None,
        device=options.devices(device) or None,
        out=out,
        checkpoint_every=checkpoint_every,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        copies=copies,
        workers=workers,
        no_fast=no_fast or None,
        pipeline=pipeline,
        seed=seed,
        seeds=None if seeds is None else _seeds(seeds),
        trust=trust or None,
        **flags,
    )
    show = output.as_json if json else output.training
    try:
        show(run())
    except PartialError as error:
        show(error.result)
        raise


def _seeds(text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise BadParameter(f"{text!r} must have the form 0,1,2", param_hint="--seeds") from None


def compare(
    groups: Annotated[
        list[str], Argument(metavar="NAME=GLOB...", help="A name for each group of runs.")
    ],
    out: Annotated[
        str, Option(metavar="FILE", help="A .png, .svg or .pdf. The table goes beside it, as .csv.")
    ] = "compare.png",
    seat: Annotated[str, Option(metavar="GLOB", help="The seats whose returns are added.")] = "*",
    json: options.Json = False,
) -> None:
    """Compare groups of runs, in training and in evaluation: a table and a figure."""
    globs: dict[str, list[str]] = {}
    for text in groups:  # A shell makes one name into several, from a=runs/{x,y}.
        ((name, glob),) = options.pairs("NAME=GLOB", [text]).items()
        globs.setdefault(name, []).append(glob)
    (output.as_json if json else output.comparison)(marl_arena.compare(globs, out=out, seat=seat))
