"""What a confined bot can and cannot do, tried on files and listeners that the tests make.

Every hog here is bounded by itself, so a limit that failed would do the machine no harm.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from marl.agent import RandomAgent
from marl.errors import InputError, UnsupportedError
from marl.v1.tournament_pb2 import Entrant, TournamentSettings
from marl.wire.envs import encode_env
from marl_arena.agents import names
from marl_arena.agents.lineup import AgentSpec
from marl_arena.launch import cgroups
from marl_arena.launch import sandbox as sandboxing
from marl_arena.launch.process import AgentProcess
from marl_arena.launch.sandbox import Sandbox, parse_size
from marl_arena.launch.server import ServerOptions, connect
from marl_arena.tournaments.monitor import Monitor
from marl_client.services import TournamentClient
from tests.e2e.commands import alive, wait_until

pytestmark = pytest.mark.skipif(
    not (os.environ.get("CI") or shutil.which("bwrap")), reason="bubblewrap is not installed"
)
MIB = 1 << 20


@pytest.fixture(scope="module")
def connection():
    with connect(ServerOptions(), {}) as connection:
        yield connection


@pytest.fixture(params=["cgroups", "rlimits"])
def limited(request):
    if request.param == "rlimits":
        return Sandbox(memory=100 * MIB, cgroups={})
    if (sandbox := Sandbox(memory=100 * MIB)).warning:
        pytest.skip("no cgroup can be made here")
    return sandbox


@pytest.fixture
def start(connection, tmp_path, monkeypatch):
    """Starts an agent, which is given no real ticket, among `rivals`."""

    def start(agent, sandbox=None, rivals=()):
        specs = [AgentSpec(("bot",), names.parse(each)) for each in (agent, *rivals)]
        sandbox = (sandbox or Sandbox()).around(connection, tmp_path / "cup", specs)
        logs = tmp_path / "cup/logs"
        process = AgentProcess(specs[0], connection.address, "t", logs, threads=1, sandbox=sandbox)
        stack.callback(process.kill)
        return process

    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield start


def folder(path, script, name="run"):
    (path := Path(path)).mkdir(parents=True, exist_ok=True)
    (path / name).write_text(f"#!/bin/sh\n{script}\n")
    (path / name).chmod(0o755)
    return str(path)


def files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{path.name}\n")
    return " ".join(str(Path(path).absolute()) for path in paths)


def said():
    return Path("cup/logs/bot.log").read_text(errors="replace")


def output(process):
    assert process.exited(60)
    return said().split()


def test_a_bot_reads_its_own_folder_and_no_other_file(start, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    paths = files("alice/own", "bob/rival", "cup/store", "home/key", "notes")
    Path("alice/link").symlink_to(Path("notes").absolute())
    script = f"cat {paths} link ../bob/rival /proc/*/root{Path.cwd()}/notes 2>/dev/null"
    assert output(start(folder("alice", script))) == ["own"]


@pytest.mark.parametrize("around", ["site-packages", "own folder"])
def test_what_is_hidden_stays_so_within_a_folder_that_the_bot_sees(
    start, connection, monkeypatch, around
):
    Path("real").mkdir()
    (site := Path("site-packages").absolute()).symlink_to("real")
    monkeypatch.syspath_prepend(site if around == "site-packages" else Path("elsewhere"))
    monkeypatch.setenv("HOME", str(site / "home"))
    monkeypatch.setattr(connection, "secrets", [site / "token", site / "ladder"])
    inside = ("library", "token", "home/key", "ladder/store", "bob/rival", "c/carol.py", "c/notes")
    paths = files(*(site / name for name in inside))
    script = f"cat {paths} {paths.replace('site-packages', 'real')} 2>/dev/null | sort -u"
    own = folder(site / "ladder/alice" if around == "site-packages" else site, script)
    rivals = folder(site / "bob", ""), site / "c/carol.py"
    assert output(start(own, rivals=rivals)) == ["library"]


def test_of_a_checkout_and_a_venvs_project_only_the_packages_are_seen(start, monkeypatch):
    monkeypatch.syspath_prepend(project := Path("project").absolute())
    monkeypatch.setattr(sys, "prefix", str(project))
    monkeypatch.setattr(sandboxing, "_PACKAGES", ("package",))
    inside = ("lib/library", "package/__init__.py", "bots/rival", "notes")
    script = f"cat {files(*(project / name for name in inside))} 2>/dev/null"
    assert output(start(folder("alice", script))) == ["library", "__init__.py"]


def test_a_lone_file_and_a_command_bring_only_what_is_named(start):
    files("bots/a.py", "bots/b.py", "weights", "cup/store")
    assert names.files_of(names.parse("bots/a.py")) == [Path("bots/a.py").absolute()]
    command = "cmd:sh -c 'cat bots/* $* 2>/dev/null' . bots/a.py weights cup/store"
    assert output(start(command)) == ["a.py", "a.py", "weights"]


def test_a_folder_keeps_an_entry_point_that_is_entered_by_itself_too(start):
    own = folder("alice", "echo ran")
    assert output(start(own, rivals=["cmd:alice/run --fast"])) == ["ran"]


def test_the_tournaments_own_folder_is_refused_as_a_bot(start):
    with pytest.raises(InputError, match="a folder of its own"):
        start(folder("cup", "true"))


def test_a_bot_writes_only_to_its_private_temporary_folders(start):
    places = ". / /usr /etc /dev /tmp /dev/shm"
    writable = "$4 ~ /^rw/ && $2 !~ /^.dev.pts/"
    script = f"""
        for at in {places}; do test -w $at && echo $at; done
        echo note > /tmp/{(name := f"marl-test-{os.getpid()}")}
        test $(id -u) = 0 && awk '{writable} {{ print "rw:" $2 }}' /proc/mounts
        grep CapEff /proc/self/status; unshare --user true 2>/dev/null && echo nested
    """
    seen = set(output(start(folder("alice", script))))
    assert seen - {"rw:/tmp", "rw:/dev/shm"} == {"/tmp", "/dev/shm", "CapEff:", "0" * 16}
    assert not Path("/tmp", name).exists()


def test_a_bot_has_none_of_the_hosts_variables(start, monkeypatch):
    monkeypatch.setenv("GRADES_PASSWORD", "hunter2")
    words = output(start(folder("alice", "cat /proc/*/environ /proc/*/cmdline | tr '\\0' ' '")))
    assert "MARL_TICKET=t" in words
    assert not [word for word in words if "hunter2" in word]


def test_a_bot_reaches_no_listener_and_no_process_but_has_the_servers_socket(start):
    abstract = f"marl-test-{os.getpid()}"
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        for address in (named := str(Path("s").absolute()), f"\0{abstract}"):
            unix = stack.enter_context(socket.socket(socket.AF_UNIX))
            unix.bind("s" if address == named else address)
            unix.listen()
        other = stack.enter_context(subprocess.Popen(["sleep", "60"]))
        stack.callback(other.kill)
        Path("spy.py").write_text(f"""
import os, socket
def attempt(name, call, *arguments):
    try:
        call(*arguments)
        print(name)
    except OSError:
        pass
attempt("tcp", socket.socket().connect, {tcp.getsockname()})
attempt("unix", socket.socket(socket.AF_UNIX).connect, {named!r})
attempt("abstract", socket.socket(socket.AF_UNIX).connect, "\\0{abstract}")
attempt("signal", os.kill, {other.pid}, 9)
calls = [socket.socket(socket.AF_UNIX) for _ in range(12)]
for call in calls:
    call.connect(os.environ["MARL_SERVER"].removeprefix("unix:"))
print(sum(bool(call.recv(1)) for call in calls))
""")
        assert output(start("cmd:python spy.py")) == ["4"]
        assert other.poll() is None


def test_a_connection_to_the_server_is_closed_at_its_ninth_call(start):
    Path("caller.py").write_text("""
import os, grpc
channel = grpc.insecure_channel(os.environ["MARL_SERVER"])
watches = []
try:
    while len(watches) < 20:
        next(watch := channel.unary_stream("/grpc.health.v1.Health/Watch")(b""))
        watches.append(watch)
finally:
    print(len(watches), flush=True)
    os._exit(0)
""")
    assert output(start("cmd:python caller.py"))[-1] == "8"


def family(process, count):
    guard = psutil.Process(process._process.pid)
    wait_until(lambda: [each.name() for each in guard.children(True)].count("sleep") == count)
    return [guard, *guard.children(recursive=True)]


def cgroups_of(member):
    made = Path(f"/proc/{member.pid}/cgroup").read_text().split("/")
    names = {word.split()[0] for word in made if word.startswith("marl-")}
    return [Path(parent, name) for parent in cgroups.parents().values() for name in names]


@pytest.mark.parametrize("isolated", [True, False])
def test_nothing_of_a_bot_is_left_when_it_is_ended(start, isolated):
    script = "(setsid sleep 60 &); sleep 60"
    process = start(folder("alice", script), Sandbox(isolated=isolated))
    members = family(process, 2)
    made = cgroups_of(members[-1])
    assert Sandbox().warning or any(path.exists() for path in made)
    process.kill()
    assert not any(map(alive, members)) and not any(path.exists() for path in made)
    assert process.breach() is None


def test_nothing_of_a_bot_is_left_when_its_host_dies(start):
    process = start(folder("alice", "(setsid sleep 60 &); sleep 60"))
    members = family(process, 2)
    made = cgroups_of(members[-1])
    process._process.stdin.close()  # Which is all that the guard sees of a SIGKILL.
    wait_until(lambda: not any(map(alive, members)))
    assert not any(path.exists() for path in made)


def test_a_bots_orphans_do_not_pile_up_outside_a_sandbox(start):
    process = start(folder("alice", "(true &); (true &); sleep 60"), Sandbox(isolated=False))
    guard, *_ = family(process, 1)
    wait_until(lambda: len(guard.children()) == 1)


def test_a_bot_cannot_delay_its_end_by_giving_its_output_to_another(start):
    Path("own").mkdir()
    with socket.create_server("own/s", family=socket.AF_UNIX):
        script = "import socket as s; c = s.socket(s.AF_UNIX); c.connect('own/s')"
        process = start(f'cmd:python -c "{script}; s.send_fds(c, [bytes(1)], [1])" own')
        assert process.exited(30) and process.state().code == 0, said()


def test_a_sandbox_ends_with_its_guard(start):
    process = start(folder("alice", "(setsid sleep 60 &); sleep 60"), Sandbox(cgroups={}))
    members = family(process, 2)
    members[0].send_signal(signal.SIGKILL)
    wait_until(lambda: not any(map(alive, members)))


def holding(mebibytes):
    return f"perl -e 'vec($x, {mebibytes} << 20, 8) = 1; sleep 60'"


MEMORY = "it ran out of memory (limit 100 MiB)"
HOGS = {
    "memory": (holding(150), MEMORY),
    "memory at once": (holding(700), MEMORY),
    "memory in parts": (f"for i in 1 2 3; do {holding(50)} & done; wait", MEMORY),
    "processes": (
        "for i in $(seq 300); do sleep 60 & done; wait",
        "it started too many processes or threads (limit 256)",
    ),
    "output": ("head -c 40M /dev/zero; sleep 60", "it flooded its output (limit 16 MiB in 5 s)"),
    "files": (
        "head -c 70M /dev/zero >/tmp/x 2>&-; sleep 60",
        "it filled its temporary folder (limit 64 MiB)",
    ),
    "files, and exits": (
        "head -c 70M /dev/zero >/dev/shm/x",
        "it filled its temporary folder (limit 64 MiB)",
    ),
}


@pytest.mark.parametrize("hog", HOGS)
def test_a_hog_is_ended_with_the_reason(start, limited, hog):
    script, reason = HOGS[hog]
    process = start(folder("hog", script), limited)
    assert process.exited(50)
    process.kill()
    assert process.breach() == reason
    assert said().endswith(f"[{reason}]\n")


def test_memory_is_limited_without_a_sandbox_too(start, limited):
    files("notes")
    script = f"cat ../notes; {holding(150)}"
    process = start(folder("hog", script), replace(limited, isolated=False))
    assert output(process)[0] == "notes" and process.breach() == MEMORY


def test_a_bot_within_its_limits_breaks_none(start, limited):
    script = "head -c 20M /dev/zero >/tmp/x; head -c 1M /tmp/x; perl -e 'vec($x, 1<<25, 8) = 1'"
    process = start(folder("alice", f"{script}; sleep 0.3; exit 3"), limited)
    assert process.exited(60) and (process.state().code, process.breach()) == (3, None)


def test_a_bot_that_spins_in_many_threads_yields_to_others_and_is_told(start, limited):
    script = "perl -e 'fork; fork; fork; alarm 20; 1 while 1'"
    guard = psutil.Process((process := start(folder("hog", script), limited))._process.pid)
    wait_until(lambda: [each.nice() for each in guard.children(True)].count(19) >= 8)
    if "cpu" in limited.cgroups:
        made = cgroups_of(guard.children()[0])
        quotas = {path / name for path in made for name in ("cpu.max", "cpu.cfs_quota_us")}
        assert [file.read_text().split()[0] for file in quotas if file.exists()] == ["100000"]
    process.kill()
    assert process.breach() == "it kept 8 threads busy, which share the time of one"


def test_a_bot_that_spins_with_no_match_is_paused_until_its_next(connection, tmp_path):
    script = "perl -e 'alarm 60; 1 while 1' & exec python -m marl_client random"
    spinner = AgentSpec(("spinner",), names.parse(folder(tmp_path / "spinner", script)))
    tournament = TournamentClient(connection, "idle")
    tournament.create(
        TournamentSettings(env=encode_env("classic/rps-v2", {}), blocks=1),
        [Entrant(name=name, supervised=True) for name in ("spinner", "latecomer")],
    )
    sandbox = Sandbox().around(connection, tmp_path, [spinner])
    with Monitor(tournament, connection, tmp_path / "logs", sandbox) as monitor:
        monitor.add("spinner", spinner)
        wait_until(lambda: monitor.poll().entrants[0].connected)
        (perl,) = (each for each in psutil.Process().children(True) if each.name() == "perl")
        wait_until(lambda: monitor.poll() and perl.status() == psutil.STATUS_STOPPED)
        monitor.add("latecomer", RandomAgent)
        wait_until(lambda: monitor.poll().HasField("end"))
        assert [game.forfeits for game in monitor.games()] == [{}, {}]
    assert not alive(perl)


def test_where_no_sandbox_can_be_made_asking_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}")
    with pytest.raises(UnsupportedError, match=r"bwrap is not on PATH.*apt install bubblewrap"):
        Sandbox()
    assert Sandbox.of(False, "1G").memory == 1024 * MIB
    folder(tmp_path, "echo bwrap: no new namespace >&2; exit 1", name="bwrap")
    with pytest.raises(UnsupportedError, match=r"no new namespace.*user namespaces"):
        Sandbox()


def test_a_gpu_and_a_server_without_a_token_are_refused(connection, tmp_path, monkeypatch):
    on_gpu = AgentSpec(("bot",), names.parse("random"), device="cuda:0")
    with pytest.raises(InputError, match="no GPU"):
        Sandbox().around(connection, tmp_path, [on_gpu])
    monkeypatch.setattr(connection, "token", None)
    with pytest.raises(InputError, match="take a bot for its operator"):
        Sandbox().around(connection, tmp_path, [])


def test_sizes():
    sizes = ("512M", "512mb", "0.5 GiB", "524288k", 512 * MIB)
    assert set(map(parse_size, sizes)) == {512 * MIB}
    for wrong in ("", "lots", "-1G", "1e9", "nan", "5X"):
        with pytest.raises(InputError, match="is not a size"):
            parse_size(wrong)
    with pytest.raises(InputError, match="64 MiB or more, with its unit"):
        Sandbox.of(False, "512")
    assert Sandbox.of(False, None) is None


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_cgroup_of_version_2_is_used_only_if_it_holds_none_but_us(tmp_path, is_alone):
    """On plain files that are laid out as the kernel's are."""
    (own := tmp_path / "fs/app.scope").mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/app.scope\n")
    (tmp_path / "mountinfo").write_text(f"3 2 0:4 / {own.parent} rw shared:9 - cgroup2 none rw\n")
    (own / "cgroup.controllers").write_text("io memory pids\n")
    (own / "cgroup.subtree_control").write_text("\n")
    (own / "cgroup.procs").write_text(f"{os.getpid()}\n" + "1\n" * (not is_alone))
    found = cgroups.parents(tmp_path)
    if is_alone:
        assert found == {"memory": str(own), "pids": str(own)}
        assert (own / "host/cgroup.procs").read_text() == str(os.getpid())
        assert (own / "cgroup.subtree_control").read_text() == "+memory +pids"
    else:
        assert found == {} and not (own / "host").exists()
