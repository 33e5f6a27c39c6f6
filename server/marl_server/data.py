"""A server's data folder: NAME.sqlite for each tournament, and tables/NAME.safetensors."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from marl.files import locked, make_folder, writing
from marl_server.tables import Tables
from marl_server.tournaments.registry import Tournaments


@asynccontextmanager
async def kept_in(folder: Path, tables: Tables, tournaments: Tournaments) -> AsyncIterator[None]:
    """Go on from what the folder holds, as its only writer. The block's end saves the tables."""
    with writing(folder):
        make_folder(folder)
    with locked(folder):
        await tables.open(folder / "tables")
        try:
            await tournaments.revive()
            yield
        finally:
            await tables.close()
