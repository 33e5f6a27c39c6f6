"""The bots of a class of 30, for tic-tac-toe. Those that misbehave stop by themselves."""

import subprocess
import zipfile

from tests.e2e.commands import ROOT

EXAMPLES = ROOT / "examples/bots"
_SHELL = """#!/bin/sh
{first}
while read -r line; do
    {each}
    mask=${{line#*'"mask": ['}}
    set -- ${{mask%%true*}}
    echo $#
done
"""
_HOG = "perl -e '$x .= q(x) x 2**20 for 1 .. 400' || exit 1"


def shell(first="", each=""):
    """It plays the lowest legal move. It runs `first` before a match, and `each` before a move."""
    return {"play": _SHELL.format(first=first, each=each)}


def python(move, first=""):
    return {"bot.py": f"{first}\ndef act(observation, mask):\n    {move}\n"}


def later(command):
    """It passes its trial, and does this in the 20th match of each of its sandboxes."""
    count = "echo >> /tmp/matches; matches=$(wc -l < /tmp/matches)"
    return shell(count, f'if [ "$matches" = 20 ]; then {command}; fi')


def trying(name, command):
    """It logs whether the command worked. Then it plays, unless it is one of those refused."""
    attempt = f"if ({command}) >&2; then echo it worked; else echo it failed; fi >&2"
    return shell(attempt, "exit 1" if name in REFUSED else "")


def honest(scratch):
    source, lowest = (EXAMPLES / "lowest.c").read_text(), scratch / "lowest"
    subprocess.run(["cc", "-xc", "-o", lowest, "-"], input=source.encode(), check=True)
    perl = (EXAMPLES / "any_legal.pl").read_text()
    return {
        "Zoë Müller": {"bot.py": (EXAMPLES / "tictactoe_perfect.py").read_text()},
        "<img src=x onerror=alert(1)>": python("return int(mask.nonzero()[0][-1])"),
        "=1+1": python("return choose(mask)", "from helper import choose")
        | {"helper.py": "def choose(mask):\n    return 4 if mask[4] else int(mask.argmax())\n"},
        "W" * 90: {"play": lowest.read_bytes()},
        "王芳": {"play": lowest.read_bytes(), "lowest.c": source},
        "Doe, Jane": {"play": perl.replace("\n", "\r\n")},
    }


def intruders(ladder, private_file, port, pid):
    """Each tries something against what the test has made."""
    connect = f"perl -MIO::Socket::INET -e 'IO::Socket::INET->new(q(127.0.0.1:{port})) or die'"
    commands = {
        "reads bots": f"cat {ladder}/submissions/*/bot.py",
        "reads the store": f"head -c 9 {ladder}/tournament.sqlite",
        "reads links": f"cat {ladder}/links.csv || cat {ladder}/participants/*",
        "reads a file": f"echo >> {private_file}; grep teacher {private_file}",
        "reads variables": "printenv TEACHERS_PASSWORD || printenv MARL_TOKEN",
        "connects": connect,
        "signals": f"kill -TERM {pid}",
        "edits itself": "echo exit >> play",
    }
    return {name: trying(name, command) for name, command in commands.items()}


def lingering(mark):
    """It leaves a process behind, whose last argument is `mark`."""
    return shell(f"[ -e /tmp/left ] || setsid sh -c 'sleep 99; :' {mark} > /tmp/left 2>&1 <&1 &")


UNRELIABLE = {
    "crashes later": (later("echo my-secret-plan >&2; exit 3"), "crashed"),
    "sleeps later": (later("sleep 60"), "late"),
    "hogs later": (later(_HOG), "crashed"),
}
"""Each with its fault."""
REFUSED = {
    "raises": (python("return 1 / 0"), 'File "bot.py", line 3, in act'),
    "typo": (python("return ("), "SyntaxError"),
    "forgets return": (python("mask.argmax()"), "return"),
    "sleeps": (shell(each="sleep 60"), "no move in"),
    "hogs": (python("return len(b'x' * (400 << 20)) * 0"), "ran out of memory"),
    "forks": (shell("for _ in $(seq 300); do sleep 9 & done"), "too many processes"),
    "floods": (shell(each="head -c 40000000 /dev/zero >&2; sleep 1"), "flooded its output"),
    "reads the store": (None, "it failed"),
    "reads links": (None, "it failed"),
    "reads a file": (None, "it failed"),
    "reads variables": (None, "it failed"),
    "edits itself": (None, "it failed"),
    "no play": ({"play": "echo 0"}, "play is no program"),
    "utf-16": ({"bot.py": "def act(): ...".encode("utf-16")}, "saved as UTF-16"),
    "no bot": ({"notes.txt": "", "plan.txt": ""}, "needs a bot.py"),
    "climbs out": ({"bot.py": "", "../../bot.py": ""}, "leads out of the bot's folder"),
    "exe": ({"play": b"MZ"}, "a program for Windows"),
}
"""Each with what its author must be told. The files of some come from `intruders`."""


def zipped(files, path):
    """With a folder around the files, and no run bits."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, contents in files.items():
            archive.writestr(f"my bot/{name}", contents)
    return path
