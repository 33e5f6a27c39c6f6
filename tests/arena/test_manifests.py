"""Which changes to its files make an entrant another bot."""

import zipfile
from pathlib import Path

import pytest

from marl.v1 import tournament_pb2 as pb
from marl_arena.agents import names, submissions
from marl_arena.tournaments.manifests import Changes, Manifests

FILES = {
    "bot.py": "import helper\nfrom nets.small import Net\nWEIGHTS, SEEN = 'weights.npy', 'seen'",
    "helper.py": "BOOK = f'{__file__}/book.txt'",
    "nets/small.py": "Net = 1",
    "weights.npy": "1",
    "book.txt": "1",
    "seen": "1",
    "moves.log": "1",
    "__pycache__/bot.pyc": "1",
    "rival.py": "1",
}
USED = ["book.txt", "bot.py", "helper.py", "nets/small.py", "seen", "weights.npy"]


def append(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Path(path).open("a") as file:
        file.write("\n")


@pytest.fixture(autouse=True)
def _in_a_bots_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


class Entered:
    """Each step reads and writes entrants.json anew, as each command does."""

    def __init__(self, text, folder="runs/cup"):
        self.text, self.folder = text, Path(folder)
        append(self.folder / "tournament.json")
        self.sha256 = self._step(lambda manifests, agent: manifests.enter("a", agent))

    def changes(self):
        entrant = pb.Entrant(name="a", sha256=self.sha256)
        return self._step(lambda manifests, agent: manifests.compare(entrant, agent))

    def settle(self, may_write=True):
        return self._step(
            lambda manifests, agent: manifests.settle("a", agent, may_write=may_write)
        )

    def _step(self, step):
        manifests = Manifests(self.folder)
        result = step(manifests, names.parse(self.text))
        manifests.save("a")
        return result


@pytest.mark.parametrize(
    ("text", "files"),
    [
        (".", sorted([*USED, "rival.py"])),
        ("bot.py", USED),
        ("bot:Class", USED),
        ("cmd:python bot.py", USED),
        ("stdio:cat book.txt", ["book.txt"]),
        ("random", []),
    ],
)
def test_an_edit_of_any_file_that_a_bot_is_made_of_is_noticed(text, files):
    bot = Entered(text)
    assert (bot.changes(), len(bot.sha256)) == (Changes(), 64 if files else 0)
    for name in FILES:
        append(name)
    assert sorted(bot.changes().edited) == files


@pytest.mark.parametrize("folder", ["runs/cup", "."])
def test_what_a_bot_or_its_tournament_writes_in_its_folder_is_no_edit(folder):
    bot = Entered(".", folder)
    written = ["seen", "table.pkl", "moves.log", "my_cache/1"]
    for name in written:
        append(name)
    assert bot.settle() == []
    outputs = ["games.csv", "tournament.sqlite-wal", "logs/a.log", "report/1.gif"]
    for name in [*written, "my_cache/2", *(f"{folder}/{name}" for name in outputs)]:
        append(name)
    assert bot.changes() == Changes()


def test_an_edit_while_it_plays_is_noticed_in_code_and_in_a_sandbox_in_any_file():
    bot = Entered(".")
    append("helper.py")
    append("weights.npy")
    assert sorted(bot.settle(may_write=False)) == ["helper.py", "weights.npy"]
    assert bot.settle() == bot.changes().edited == ["helper.py"]


def test_a_command_that_finds_none_of_its_files_is_not_taken_for_a_new_bot(tmp_path, monkeypatch):
    bot = Entered("cmd:python bot.py", tmp_path / "cup")
    monkeypatch.chdir("nets")
    assert bot.changes() == Changes(gone=True)


def test_a_new_file_is_named_once_and_then_watched():
    bot = Entered(".")
    append("better.npy")
    assert (bot.changes(), bot.changes()) == (Changes(added=["better.npy"]), Changes())
    Path("better.npy").unlink()
    assert bot.changes() == Changes(edited=["better.npy"])


def test_the_stores_hash_decides_if_the_list_of_files_is_lost():
    bot = Entered("bot.py")
    Path("runs/cup/entrants.json").unlink()
    assert bot.changes() == Changes()
    Path("runs/cup/entrants.json").unlink()
    append("helper.py")
    assert bot.changes().edited


def test_a_bot_that_was_entered_with_no_hash_is_watched_from_its_next_resume():
    bot = Entered("bot.py")
    bot.sha256 = ""
    Path("runs/cup/entrants.json").unlink()
    assert (bot.changes(), bot.changes()) == (Changes(unknown=True), Changes())
    append("bot.py")
    assert bot.changes().edited == ["bot.py"]


def test_a_zip_is_known_by_its_files_and_not_by_how_it_was_packed():
    def pack(files):
        with zipfile.ZipFile("a.zip", "w") as archive:
            for name, text in files.items():
                archive.writestr(name, text)

    pack({"bot.py": "1"})
    bot = Entered("a.zip")
    assert bot.sha256 == submissions.unpack(Path("a.zip"), Path("store")).sha256
    append(Path(names.parse("a.zip").folder, "seen"))
    pack({"again/bot.py": "1"})
    assert bot.changes() == Changes()
    pack({"bot.py": "1", "weights": "1"})
    assert bot.changes() == Changes(edited=["its files"])
