"""Every block of code in the manual is run, in its page's order, in a folder like a clone.

- `sh` goes to bash, which finds only the programs of `programs.py`. `marl serve` runs until the
  next one or the page's end. `marl agent`, and a command that waits for a `remote` player, run
  beside the rest of their block; TICKET stands for the last ticket that was shown.
- `marl ladder serve` is like `marl serve`, and each LINK is the next that `invite` has shown.
- `python` is a whole script. In `print(x)  # 1.5...` the comment must match what is printed.
- A first line such as `# bot.py` or `# bot.py, played by: COMMAND` writes the file, and runs that.
- `text` is for output, diagrams and signatures. `reader.py` has the other kinds; a new one fails.
- A block that uses what another page makes, by `--out` or as a file, has that block run first.
- A block with `--ray` is run by `tests/e2e/test_ray.py`, on its cluster.
- Every HOST:PORT becomes a free port on loopback; steps, episodes and blocks are made few.
"""

import pytest

from tests.docs import pages
from tests.docs.reader import Reader


@pytest.fixture
def reader(tmp_path, forks, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with Reader(tmp_path, forks) as reader:
        yield reader


@pytest.mark.parametrize("page", list(filter(pages.blocks, pages.PAGES)))
def test_a_reader_can_follow_the_page(reader, page):
    for block in pages.blocks(page):
        reader.follow(block)
    reader.stop_serving()


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("", "marl envs\n", "give the block one of"),
        ("text", "marl envs\n", "commands go in"),
        ("text", ".venv/bin/python -m benchmarks.speed\n", "commands go in"),
        ("sh", "marl describe ppo\nmarl describe --no-such-flag\n", "No such option"),
        ("sh", "marl agent random --match nothing --no-such-flag\n", "No such option"),
        ("sh", "make no-such-target\n", "No rule"),
        ("sh", "sleep 0\n", "command not found"),
        ("python", "print(1 + 1)  # 3\n", "no '\\^3"),
        ("python", "import no_such_module\n", "ModuleNotFoundError"),
    ],
)
def test_a_wrong_block_fails(reader, language, text, complaint):
    with pytest.raises(AssertionError, match=complaint):
        reader.follow(pages.Block("a page", language, text))
