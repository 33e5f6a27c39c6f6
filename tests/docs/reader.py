"""Doing what a page says, block by block, as its reader would."""

import math
import re
import socket
import sys
import tomllib
from contextlib import ExitStack

from google.protobuf import text_format

from marl.system import addresses
from marl.v1 import play_pb2 as pb
from tests.docs import pages
from tests.docs.shell import Shell, commands
from tests.e2e.commands import ROOT, built, wait_until

_ADDRESS = re.compile(r"\b(?!rsa:)\w[\w.-]*:(\d{4,5})\b")  # Not a key's size.
_STEPS = re.compile(r"(--steps |\bsteps ?= ?|\brange\()(\d[\d_]{3,})")
_BUILDS = {"node": "clients/node/dist", "cpp": "clients/cpp/build"}
_PRINTS = {
    "agent": r"^the match finished after [1-9]",
    "check": r"^pass ",
    "compare": r"^the picture is in ",
    "describe": r"^(seat|setting) ",
    "envs": r"^\S+-v\d+ ",
    "eval": r"^seat +mean return",
    "ladder final": r"^duel: [1-9]",
    "ladder submit": r"^accepted",
    "match create": r"^created ",
    "tournament": r"^\S+: [1-9]\d* games",
    "train": r"^trained for .* [1-9][\d,]* steps",
    "watch": r"^the picture is in ",
}


class Reader(ExitStack):
    def __init__(self, home, forks):
        super().__init__()
        self._ports, self._server, self._ticket = {}, None, "TICKET"
        self._links = []
        self._shell = self.enter_context(Shell(home, forks, self._fitted(addresses.DEFAULT)))

    def follow(self, block):
        kinds = {
            "sh": self._run_commands,
            "python": self._run_script,
            "toml": tomllib.loads,
            "js": self._require_a_command,
            "cpp": _require_compiled,
            "textproto": _require_own_bytes,
            "text": _require_no_command,
        }
        assert block.language in kinds, f"{block.where}: give the block one of {[*kinds]}"
        if block.needs_cluster:  # Ray may run only in the network that test_ray.py confines it to.
            return
        if block.names("supersuit") and sys.version_info >= (3, 13):  # It has no wheel there.
            return
        for client, build in _BUILDS.items():
            if f"clients/{client}" in block.where + block.text:
                built(ROOT / build)
        self._prepare(block)
        print("following", block.where)
        text = block.text if block.language in ("cpp", "textproto") else self._fitted(block.text)
        if block.file:
            (self._shell.folder / block.file).parent.mkdir(parents=True, exist_ok=True)
            (self._shell.folder / block.file).write_text(text, "utf-8")
        kinds[block.language](text)
        if command := pages.command_in_heading(text):
            self._run_commands(command)
        for path in block.makes:
            assert (self._shell.folder / path).exists(), f"{block.where} did not make {path}"

    def stop_serving(self):
        if server := self._server:
            self._server = None
            server.process.terminate()
            _finish(server)

    def _prepare(self, block):
        """Follow the blocks, on any page, that make what this one uses."""
        for other in (other for page in pages.PAGES for other in pages.blocks(page)):
            wanted = filter(block.names, other.makes - block.makes)
            if not all((self._shell.folder / path).exists() for path in wanted):
                self.follow(other)

    def _fitted(self, text):
        """With free ports on loopback, and far fewer steps. A larger number stays the larger."""
        text = _ADDRESS.sub(lambda found: f"127.0.0.1:{self._free_port(found[1])}", text)
        return _STEPS.sub(lambda found: f"{found[1]}{4 * math.isqrt(int(found[2]))}", text)

    def _free_port(self, named):
        """While it is bound here nobody is given it, yet a server can listen on it."""
        if named not in self._ports:
            holder = self.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self._ports[named] = holder.getsockname()[1]
        return self._ports[named]

    def _run_commands(self, script):
        """A command that waits for others has a terminal of its own."""
        waiting = []
        for command in commands(script):
            command = re.sub(r"\bTICKET\b", self._ticket, command)
            if re.search(r"\bLINK\b", command):
                command = command.replace("LINK", self._next_link())
            if _is("(ladder )?serve", command):
                self.stop_serving()
                self._server = self._shell.start(command, alone=True)
                self._server.expect(r"^listening on 127\.0\.0\.1:\d+$")
            elif _is("agent", command):
                waiting.append(self._shell.start(command, alone=True))
            elif re.search(r"=remote\b|--listen\b", command):
                waiting.append(host := self._shell.start(command, alone=True))
                self._ticket = host.expect(r"--ticket (\w+)\s")[1]
            else:
                _finish(job := self._shell.start(command))
                self._links += re.findall(r"http://\S+#\w+", job.output)
        while waiting:  # In the order in which they end, since one that fails holds up the rest.
            wait_until(lambda: any(job.over for job in waiting))
            waiting.remove(first := next(job for job in waiting if job.over))
            _finish(first)

    def _next_link(self):
        if not self._links:
            self.follow(pages.blocks("docs/hosting.md")[0])
        return self._links.pop(0)

    def _run_script(self, text):
        (self._shell.folder / "snippet.py").write_text(text, "utf-8")
        _finish(job := self._shell.start("python snippet.py"))
        for shown in re.findall(r"^ *print\(.*\)  # (.+)", text, re.M):
            job.expect("^" + ".*".join(map(re.escape, shown.split("..."))) + "$")

    def _require_a_command(self, text):
        assert pages.command_in_heading(text), "begin with `// FILE, played by: COMMAND`"


def _is(verb, command):
    return re.search(rf"^[^#\n]*\bmarl {verb}\b", command, re.M)


def _finish(job):
    assert job.process.wait() == 0, job
    assert "Traceback" not in job.output, job
    for verb, pattern in _PRINTS.items():
        if _is(verb, job.command) and not re.search(r"--json|--help| > ", job.command):
            job.expect(pattern)


def _require_compiled(text):
    """Compiling it again would take many seconds, so it must be an example that `make` compiles."""
    assert text in [path.read_text("utf-8") for path in ROOT.glob("clients/cpp/examples/*.cc")]


def _require_own_bytes(text):
    """Each message follows a comment with its sender and its serialised bytes."""
    kinds = {"client": pb.PlayRequest, "server": pb.PlayResponse}
    for message in text.split("\n\n"):
        sender, digits, fields = re.fullmatch(r"(?s)# (\w+):(.*?)\n(?!#)(.*)", message).groups()
        parsed = text_format.Parse(fields, kinds[sender]())
        assert parsed.SerializeToString() == bytes.fromhex(digits.replace("#", ""))


def _require_no_command(text):
    command = r"^(\.venv/bin/)?(marl|make|python) [^A-Z\[]*$"
    assert not re.search(command, text, re.M), "commands go in an `sh` block"
