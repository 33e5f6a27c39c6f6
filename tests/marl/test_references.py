import sys
from pathlib import Path

import pytest

from marl.errors import NotFoundError
from marl.system import references


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """Works in an empty folder, and forgets what was imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in (getattr(sys.modules[name], "__file__", None) or ""):
            del sys.modules[name]


def write(file, text):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text(text)


def test_file_is_run_once_and_can_import_its_neighbours():
    write("alice/alices_helper.py", "STRENGTH = 3")
    write("alice/bot.py", "from alices_helper import STRENGTH\nclass Bot: strength = STRENGTH")
    assert references.load("alice/bot.py:Bot").strength == 3
    assert references.load("alice/bot.py:Bot") is references.load("./alice/bot.py:Bot")


def test_files_of_like_names_replace_neither_each_other_nor_a_module():
    files = ["a/bot.py", "b/bot.py", "a_bot.py", "c/json.py"]
    for file in files:
        write(file, f"NAME = {file!r}")
    assert [references.load(f"{file}:NAME") for file in files] == files
    assert not hasattr(sys.modules["json"], "NAME")


def test_module_may_be_installed_or_in_the_working_folder():
    write("my_own_env.py", "NAME = 'mine'")
    assert references.load("my_own_env:NAME") == "mine"
    assert references.load("pathlib:Path") is Path


def test_absolute_reference_holds_in_another_folder(monkeypatch):
    write("alice/bot.py", "NAME = 'alice'")
    reference = references.absolute("alice/bot.py:NAME")
    monkeypatch.chdir("alice")
    assert references.load(reference) == "alice"
    assert references.absolute("pathlib:Path") == "pathlib:Path"


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("bott.py:Bot", "no file 'bott.py'. Did you mean 'bot.py'"),
        ("bot.py:Bott", "bot.py defines no 'Bott'. Did you mean 'Bot'"),
        ("bot.py", "'bot.py' is not of the form file.py:NAME"),
        ("no_such_package.bot:Bot", "no module 'no_such_package.bot'"),
        ("../bot:Bot", "neither a module's name nor a .py file"),
    ],
)
def test_wrong_reference_says_which_part_is_wrong(reference, reason):
    write("bot.py", "class Bot: pass")
    with pytest.raises(NotFoundError, match=reason):
        references.load(reference)


@pytest.mark.parametrize("reference", ["broken_bot.py:Bot", "broken_bot:Bot"])
def test_users_own_error_is_raised_each_time_and_shown_without_our_frames(reference):
    write("broken_bot.py", "import a_missing_dependency")
    for _ in range(2):
        with pytest.raises(ModuleNotFoundError, match="a_missing_dependency") as caught:
            references.load(reference)
    caught.value.__traceback__ = caught.tb.tb_next  # Drops this test's own frame.
    shown = references.users_traceback(caught.value)
    assert shown.count('File "') == 1
    assert 'broken_bot.py", line 1' in shown
