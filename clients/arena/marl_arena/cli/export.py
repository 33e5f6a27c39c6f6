"""`marl export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import marl_arena
from marl_arena.cli import options, output


def export(
    run: Annotated[str, Argument(metavar="RUN", help="RUN, RUN@STEP or RUN@best.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="The model to write.")],
    seat: Annotated[
        str | None,
        Option("--seat", metavar="SEAT", help="Whose policy, if the run has several agents."),
    ] = None,
    trust: options.Trust = False,
    json: options.Json = False,
) -> None:
    """Write a run's policy as an ONNX model, which plays without torch."""
    result = marl_arena.export(run, seat, out=out, trust=trust)
    if json:
        output.as_json(result)
        return
    ports = {"input": result.inputs, "output": result.outputs}
    rows = ((name, kind, form) for kind, each in ports.items() for name, form in each.items())
    output.table(("name", "is", "holds"), rows)
    print(f"the policy of {result.seat} at step {result.step:,} is in {result.out}")
