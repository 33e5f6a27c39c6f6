"""Folders, zips and files as students hand them in."""

import codecs
import os
import stat
import subprocess
import tracemalloc
import zipfile

import pytest

from marl.errors import InputError, LimitError
from marl_arena.agents import submissions
from marl_arena.agents.submissions import MOST_BYTES, MOST_FILES, unpack

PLAY = b"#!/bin/sh\n. ./lib/say.sh\nsay\n"
FILES = {"play": PLAY, "lib/say.sh": b"say() {\ncat d\xc3\xa9but\n}\n", "début": b"4\r\n"}
BOT = b"def act(observation, mask):\n    return mask.argmax()\n"


class Link(bytes):
    pass


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    """As on Windows, the files have no modes."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            info = zipfile.ZipInfo(name)
            info.external_attr = stat.S_IFLNK << 16 if isinstance(data, Link) else 0x20
            archive.writestr(info, data, method, 1)
    return path


def folder(path, files):
    path.mkdir(exist_ok=True)
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, Link):
            (path / name).symlink_to(data.decode())
        else:
            (path / name).write_bytes(data)
    return path


def contents(path):
    return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}


def under(prefix, files=FILES):
    return {prefix + name: data for name, data in files.items()}


def from_windows(data):
    return codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n")


PACKINGS = {
    "bare": FILES,
    "in a folder": under("my bot (1)/"),
    "in two, beside a report": under("work/v2/") | {"report.pdf": b"%PDF"},
    "with dots": under("./"),
    "from Windows": {
        "bot\\play": from_windows(PLAY),
        "bot\\lib\\say.sh": from_windows(FILES["lib/say.sh"]),
        "bot\\début": FILES["début"],
        "bot\\Thumbs.db": b"",
    },
    "with CR alone": FILES | {n: FILES[n].replace(b"\n", b"\r") for n in ("play", "lib/say.sh")},
    "from macOS": under("bot/", {n.replace("é", "e\u0301"): data for n, data in FILES.items()})
    | {"__MACOSX/bot/._play": b"\0", "bot/.DS_Store": b"\0", "bot/._play": b"\0"},
    "with what tools leave": FILES
    | {".git/HEAD": b"", "lib/__pycache__/a.pyc": b"", "cup/tournament.json": b"", "cup/x": b""}
    | {"venv/pyvenv.cfg": b"", "venv/bin/python": Link(b"/usr/bin/python3")},
}


@pytest.mark.parametrize("pack", [zipped, folder])
@pytest.mark.parametrize("packing", PACKINGS)
def test_however_a_bot_is_packed_it_has_one_hash_and_runs(tmp_path, pack, packing):
    plain = unpack(folder(tmp_path / "plain", FILES), tmp_path / "plain store")
    got = unpack(pack(tmp_path / "alice", PACKINGS[packing]), tmp_path / "store")
    assert list((tmp_path / "store").iterdir()) == [tmp_path / "store" / plain.sha256]
    assert contents(got.folder) == FILES and not (tmp_path / "store").stat().st_mode & 0o077
    assert subprocess.check_output("./play", cwd=got.folder) == b"4\r\n"
    (tmp_path / "again").write_bytes(submissions.pack(tmp_path / "alice"))
    assert unpack(tmp_path / "again", tmp_path / "store") == got


def test_names_in_a_zip_that_does_not_declare_its_utf8_are_read(tmp_path):
    path = zipped(tmp_path / "a.zip", {"bot.py": BOT, "dXXbut": b""})
    path.write_bytes(path.read_bytes().replace(b"dXXbut", "début".encode()))
    assert set(contents(unpack(path, tmp_path / "store").folder)) == {"bot.py", "début"}


def test_any_change_of_a_name_or_a_byte_changes_the_hash(tmp_path):
    versions = [{"a": b"1"}, {"a": b"2"}, {"b": b"1"}, {"a": b"1", "b": b""}]
    packed = (zipped(tmp_path / "a.zip", {"bot.py": BOT} | files) for files in versions)
    assert len({unpack(path, tmp_path / "store").sha256 for path in packed}) == len(versions)


@pytest.mark.parametrize(
    ("name", "data", "becomes"),
    [("My Bot.PY", BOT, "bot.py"), ("a.py", b"#!python\n" + BOT, "bot.py"), ("a.sh", PLAY, "play")],
)
def test_a_bot_of_one_file_may_have_any_name(tmp_path, name, data, becomes):
    inner = folder(tmp_path / "alice", {name: data})
    outer = folder(tmp_path / "download", {})
    for source in (inner, inner / name, zipped(outer / "a.zip", {name: data}), outer):
        assert contents(unpack(source, tmp_path / "store").folder) == {becomes: data}


@pytest.mark.parametrize("pack", [zipped, folder])
def test_a_link_is_followed_only_to_the_bots_own_files(tmp_path, pack):
    own = pack(tmp_path / "own", {"play": Link(b"src/a.sh"), "src/a.sh": PLAY})
    assert contents(unpack(own, tmp_path / "store").folder) == {"play": PLAY, "src/a.sh": PLAY}
    (secret := tmp_path / "secret").write_text("marks")
    for number, target in enumerate([bytes(secret), b"../secret", b"..", b"x"]):
        with pytest.raises(InputError, match="'x' is a link to none of its files"):
            unpack(pack(tmp_path / str(number), {"bot.py": BOT, "x": Link(target)}), tmp_path)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "is empty"),
        ({"main.py": BOT, "util.py": b""}, "needs a bot.py .* has only 'main.py', 'util.py'"),
        ({"bot.rar": b"Rar!"}, "only a zip"),
        ({"bot.ipynb": b"{}"}, "has only 'bot.ipynb'"),
        ({"v1/bot.py": BOT, "v2/bot.py": BOT}, "several bots: in 'v1', 'v2'"),
        ({"bot.py": BOT, "../x": b""}, "leads out"),
        ({"bot.py": BOT, "a\\..\\..\\x": b""}, "leads out"),
        ({"bot.py": BOT, "/x": b""}, "leads out"),
        ({"C:\\bot.py": BOT}, "leads out"),
        ({"bot.py": BOT, "./bot.py": b""}, "'bot.py' twice"),
        ({"bot.py": BOT, "a": b"", "a/b": b""}, "'a' twice"),
        ({"bot.py": BOT, "a/" * 200 + "b": b""}, "longer than 255"),
        ({"bot.py": BOT.decode().encode("utf-16")}, "UTF-16"),
        ({"play": b"MZ\x90"}, "for Windows"),
        ({"play": b"echo 1\n"}, "#!/bin/sh"),
    ],
)
def test_a_refusal_says_why_and_leaves_nothing(tmp_path, files, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        unpack(zipped(tmp_path / "a.zip", files), tmp_path / "deep/store")
    assert str(tmp_path) not in str(refusal.value)
    assert list(tmp_path.iterdir()) == [tmp_path / "a.zip"]


def test_a_zip_that_is_damaged_anywhere_is_refused_or_gives_the_same_bytes(tmp_path):
    whole = zipped(path := tmp_path / "a.zip", {"bot.py": BOT}).read_bytes()
    causes = set()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            try:
                assert contents(unpack(path, tmp_path / "store").folder) == {"bot.py": BOT}
            except InputError as error:
                causes.add(str(error))
    for words in ("cut short", "'bot.py' in it is damaged", "without a password", "Deflate"):
        assert any(words in cause for cause in causes)


def test_a_pipe_is_refused_and_not_read(tmp_path):
    os.mkfifo(folder(tmp_path / "alice", {"bot.py": BOT}) / "pipe")
    with pytest.raises(InputError, match="'pipe' is not a plain file"):
        unpack(tmp_path / "alice", tmp_path / "store")


def test_a_bomb_is_refused_without_being_unpacked_even_if_it_lies_about_its_size(tmp_path):
    bomb = zipped(tmp_path / "a.zip", {"bot.py": BOT, "zeros": bytes(MOST_BYTES)})
    size = MOST_BYTES.to_bytes(4, "little")
    (liar := tmp_path / "b.zip").write_bytes(bomb.read_bytes().replace(size, b"\1\0\0\0"))
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match="larger than 100 MiB unpacked: 'zeros'"):
            unpack(bomb, tmp_path / "store")
        with pytest.raises(InputError, match="damaged"):
            unpack(liar, tmp_path / "store")
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pack", [zipped, folder])
def test_too_many_files_are_refused(tmp_path, pack):
    files = {"bot.py": BOT} | {str(number): b"" for number in range(MOST_FILES)}
    with pytest.raises(LimitError, match="more than 2,000 files"):
        unpack(pack(tmp_path / "alice", files), tmp_path / "store")


def test_only_a_folder_that_cannot_run_as_it_is_needs_a_copy(tmp_path):
    for name, files in {
        "python": {"bot.py": BOT},
        "ready": {"play": PLAY},
        "no bot": {"a/bot.py": BOT, "b/bot.py": BOT},
        "no run bit": {"play": PLAY},
        "crlf": {"play": from_windows(PLAY)},
        "wrapped": {"bot/bot.py": BOT, "__MACOSX/x": b""},
    }.items():
        folder(tmp_path / name, files)
    (tmp_path / "ready/play").chmod(0o755)
    (tmp_path / "crlf/play").chmod(0o755)
    names = [*(path.name for path in tmp_path.iterdir()), "a.ZIP", "cmd:python a.zip", "random", ""]
    needing = set(filter(submissions.needs_unpacking, names))
    assert needing == {"no run bit", "crlf", "wrapped", "a.ZIP"}
