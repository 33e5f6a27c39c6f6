"""`marl ladder`, as a host and a class use it."""

import csv
import gc
import http.client
import json
import os
import re
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest
from PIL import Image
from playwright.sync_api import expect

import marl_arena
from marl.errors import AccessError, ArenaError, InputError, NotFoundError, TakenError
from marl_arena import ladder
from marl_arena.ladder import intake
from marl_server.tournaments.store import TournamentStore
from tests.e2e import classroom
from tests.e2e.certificates import self_signed
from tests.e2e.classroom import REFUSED, UNRELIABLE, python, shell, zipped
from tests.e2e.commands import Command, alive, run, wait_until

TICTACTOE = "classic/tictactoe-v3"
HONEST_RULES = {"blocks": 1, "seed": 7, "opening_moves": 2}


@contextmanager
def serving(*arguments, **options):
    with Command("ladder", "serve", *arguments, "--web", "127.0.0.1:0", **options) as host:
        line = host.stdout.readline()
        assert re.fullmatch(r"listening on 127\.0\.0\.1:\d+\n", line), host.result().err
        yield host


def ask(link, route, body=None, **headers):
    """As the page does. Returns the status and the body."""
    url = urlsplit(link)
    headers |= {"Authorization": f"Bearer {url.fragment}"} if url.fragment else {}
    with closing(http.client.HTTPConnection(url.netloc)) as connection:
        connection.request("POST" if body else "GET", f"/api/{route}", body, headers)
        return (response := connection.getresponse()).status, response.read()


def own(link, page=0):
    return json.loads(ask(link, f"own?page={page}")[1])


def stored(folder):
    return TournamentStore(Path(folder, "tournament.sqlite")).load().games


def ranked(folder):
    return {each.name for each in ladder.standings(folder, progress=False).standings}


def links_of(folder, *names):
    return {each.name: each.link for each in ladder.invite(folder, names).participants}


def upload(page, link, path):
    """Returns the verdict, and the text that explains it."""
    page.goto("about:blank")
    page.goto(link)
    page.get_by_label("Hand in a bot").set_input_files(path)
    page.get_by_role("button", name="Upload").click()
    verdict = page.locator("#submissions .badge:not([data-state='on trial']), #refusal:not(:empty)")
    return verdict.inner_text() == "accepted", page.locator("#own").inner_text()


@pytest.mark.timeout(600)
def test_a_class_of_30_hands_in_and_no_bot_changes_the_results_of_the_honest(marl, page, tmp_path):
    folder, mark = tmp_path / "class", secrets.token_hex(8)
    (marks := tmp_path / "marks.txt").write_text("the teacher's own")
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        bystander = stack.enter_context(subprocess.Popen(["sleep", "900"]))
        stack.callback(bystander.kill)
        honest = classroom.honest(tmp_path)
        intruders = classroom.intruders(folder, marks, listener.getsockname()[1], bystander.pid)
        bots = honest | intruders | {"lingers": classroom.lingering(mark)}
        bots |= {name: files for name, (files, _) in (UNRELIABLE | REFUSED).items() if files}
        zips = {name: zipped(bots[name], tmp_path / f"{n}.zip") for n, name in enumerate(bots)}
        assert len(bots) == 30

        flags = [f"--{name.replace('_', '-')}={value}" for name, value in HONEST_RULES.items()]
        flags += ["--out", folder, "--move-time", 5, "--memory", "256M"]
        variables = os.environ | {"TEACHERS_PASSWORD": "the teacher's own"}
        host = stack.enter_context(serving(TICTACTOE, *flags, env=variables))
        with Path("class.csv").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([("No.", "Name"), *enumerate(bots)])
        invited = marl("ladder", "invite", folder, "--from", "class.csv", "--json").json()
        links = {each["name"]: each["link"] for each in invited["participants"]}
        assert list(links) == list(bots) and len(set(links.values())) == 30

        # Those that will be accepted come first, and play while the others hand in.
        for number, name in enumerate(sorted(bots, key=lambda name: name in REFUSED)):
            if number % 4 == 0:
                accepted, said = upload(page, links[name], zips[name])
            else:
                result = marl("ladder", "submit", zips[name], "--link", links[name], "--json")
                accepted, said = map(json.loads(result.out).get, ("accepted", "reason"))
                assert result.status == (0 if accepted else 2)
            assert accepted == (name not in REFUSED), (name, said)
            assert accepted or REFUSED[name][1] in said, said

        playing = len(bots) - len(REFUSED)
        page.evaluate("sessionStorage.clear()")
        page.goto(links["exe"].partition("#")[0])
        expect(page.get_by_role("status")).to_have_text(f"{playing * (playing - 1)} games played")
        _check_pages(page, links)
        for name in intruders:
            of = "trial" if name in REFUSED else "games"
            log = ask(links[name], f"log?submission=1&of={of}")[1].decode()
            assert "it failed" in log and "it worked" not in log, (name, log)
        everyone = psutil.Process(host.pid).children(recursive=True)
        lingering = [each for each in everyone if alive(each) and each.cmdline()[-1:] == [mark]]
        assert lingering
        assert host.stop(signal.SIGTERM).status == 0  # It waits for every process to have gone.
        assert bystander.poll() is None and marks.read_text() == "the teacher's own"
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()

    standings = marl("ladder", "standings", folder, "--json").json()
    assert {each["name"] for each in standings["standings"]} == bots.keys() - REFUSED.keys()
    faults = {(each["name"], each["fault"]) for each in standings["forfeits"]}
    assert faults == {(name, fault) for name, (_, fault) in UNRELIABLE.items()}
    causes = {each["name"]: each["detail"] for each in standings["forfeits"]}
    assert "ran out of memory (limit 256 MiB)" in causes["hogs later"]
    assert "'=1+1" in (folder / "standings.csv").read_text("utf-8")
    assert "'=1+1" in (folder / "links.csv").read_text("utf-8")

    entrants = {f"{name} #1": zips[name] for name in honest}
    marl_arena.tournament(TICTACTOE, entrants, out="alone", replays=0, **HONEST_RULES)
    among_them = [game for game in stored(folder) if entrants.keys() >= set(game.pairing)]
    assert len(among_them) == len(honest) * (len(honest) - 1)
    assert Counter(g.digest for g in among_them) == Counter(g.digest for g in stored("alone"))


def _check_pages(page, links):
    """The public one, which is open, and then that of the author of a bot that has crashed."""
    page.set_viewport_size({"width": 360, "height": 700})
    rows = page.locator("#leaderboard li")
    expect(rows.locator("bdi")).to_have_count(len(links) - len(REFUSED))
    assert set(rows.locator("bdi").all_inner_texts()) == links.keys() - REFUSED.keys()
    expect(rows.first).to_contain_text(re.compile(r"Zoë Müller\+\d+[+-]\d+ (to \+\d+|or more)"))
    expect(page.locator("#own")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    page.goto("about:blank")
    page.goto(links["crashes later"])
    page.get_by_role("button", name="Log of #1", exact=True).click()
    expect(page.get_by_role("dialog")).to_contain_text("my-secret-plan")
    page.get_by_role("button", name="Close").click()
    page.get_by_role("button", name="Replay").first.click()
    expect(page.get_by_role("dialog").get_by_role("img")).to_have_js_property("complete", True)
    assert page.get_by_role("dialog").get_by_role("img").evaluate("each => each.naturalWidth")
    page.get_by_role("button", name="Close").click()
    page.get_by_role("button", name="Older").click()
    expect(page.get_by_role("button", name="Newer")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert "#" not in page.url


def test_a_kill_loses_no_game_and_no_upload_that_was_acknowledged(tmp_path):
    folder, bot = tmp_path / "ladder", zipped(shell("sleep 1"), tmp_path / "bot.zip")
    command = (TICTACTOE, "a=random", "b=random", "--out", folder, "--blocks", 60)
    with serving(*command) as host:
        link = links_of(folder, "ann")["ann"]
        wait_until(lambda: json.loads(ask(link, "leaderboard")[1])["games"])
        before = stored(folder)
        assert ask(link, "submissions?file=bot.zip", bot.read_bytes())[0] == 200
        host.stop(signal.SIGKILL)
    (pending,) = json.loads((folder / "submissions.json").read_text())["submissions"]
    assert pending["accepted"] is None
    (folder / "submissions/.half-unpacked").mkdir()
    with ladder.serve(out=folder.rename(tmp_path / "moved"), web="127.0.0.1:0", blocks=1):
        wait_until(lambda: own(link)["games"])
        assert [each["accepted"] for each in own(link)["submissions"]] == [True]
    assert not any((tmp_path / "moved/submissions").glob(".*"))
    after = stored(tmp_path / "moved")
    assert after[: len(before)] == before and not any(game.forfeits for game in after)
    assert {name for game in after for name in game.pairing} == {"a #1", "b #1", "ann #1"}


@pytest.fixture(scope="module")
def club(tmp_path_factory):
    """A running ladder, where ann's second bot forfeits its first game with bob's."""
    home = tmp_path_factory.mktemp("club")
    buggy = shell("echo >> /tmp/matches", "[ $(wc -l < /tmp/matches) = 3 ] && echo ann-secret")
    ann = zipped(buggy | {"run.json": "{}"}, home / "ann.zip")
    with ladder.serve(TICTACTOE, {"host": "random"}, out=home / "ladder", blocks=1, uploads=3):
        links = links_of(home / "ladder", "ann", "bob", "cy")
        (first := home / "first.py").write_text(python("return int(mask.argmax())")["bot.py"])
        assert ladder.submit(first, link=links["ann"]).accepted
        wait_until(lambda: len(own(links["ann"])["games"]) == 2)
        assert ladder.submit(ann, link=links["ann"]).accepted
        wait_until(lambda: len(own(links["ann"])["games"]) == 4)
        assert ladder.submit(zipped(shell(), home / "bob.zip"), link=links["bob"]).accepted
        wait_until(lambda: len(own(links["bob"])["games"]) == 4)
        broken = zipped(shell(each="exit 1"), home / "broken.zip")
        assert not ladder.submit(broken, link=links["ann"]).accepted
        yield home / "ladder", links


def test_a_new_submission_starts_a_new_rating_and_a_refused_one_changes_nothing(club):
    folder, links = club
    result = ladder.standings(folder)
    assert {each.name: each.games for each in result.standings} == {"host": 6, "ann": 4, "bob": 4}
    assert result.sha256["ann"] == own(links["ann"])["submissions"][1]["sha256"]
    assert "ann #1" in (folder / "games.csv").read_text()


def test_the_cause_of_a_forfeit_and_the_log_are_for_their_author_alone(club):
    _, links = club
    ann, bob, public = links["ann"], links["bob"], links["bob"].partition("#")[0]
    assert b"ann-secret" in ask(ann, "own")[1]
    (won,) = [game for game in own(bob)["games"] if game["forfeits"]]
    assert won["result"] == "won"
    routes = ["own", "leaderboard", *(f"log?submission={n}&of=games" for n in range(4))]
    for text in (ask(link, route)[1] for link in (bob, public) for route in routes):
        assert b"ann-secret" not in text and b"seed" not in text and ann[-32:].encode() not in text
    for route in ("log?submission=1", f"replay?game={won['id']}", "submissions?bytes=1"):
        assert ask(public, route)[0] == ask(f"{public}#{'0' * 32}", route)[0] == 401


def test_a_replay_is_of_ones_own_finished_game_and_quotes_no_forfeit(club, monkeypatch, tmp_path):
    _, links = club
    (game,) = [each["id"] for each in own(links["ann"])["games"] if each["result"] == "forfeited"]
    written = []
    monkeypatch.setattr(
        "PIL.ImageDraw.ImageDraw.text", lambda _, at, text, *__: written.append(text)
    )
    (tmp_path / "game.gif").write_bytes(ask(links["bob"], f"replay?game={game}")[1])
    assert Image.open(tmp_path / "game.gif").format == "GIF"
    assert written[-1] == "bob won; ann forfeited (illegal)"
    assert ask(links["cy"], f"replay?game={game}")[0] == 404
    assert ask(links["bob"], "replay?game=99")[0] == 404


def test_uploads_beyond_the_limits_are_refused_before_they_are_read(club, monkeypatch):
    folder, links = club
    status, text = ask(links["bob"], "submissions", b"x", **{"Content-Length": str(1 << 40)})
    assert (status, text) == (429, b"it is larger than 100 MiB\n")
    refusal = ladder.submit(folder.parent / "first.py", link=links["ann"])
    assert re.search(r"all 3 of your .* possible in 2[34] h", refusal.reason)
    assert (refusal.accepted, refusal.sha256) == (False, None)
    monkeypatch.setattr(intake, "_DAY_SECONDS", 0)
    assert own(links["ann"])["uploads_left"] == 3


def test_the_same_files_again_or_no_bot_at_all_use_up_no_upload(club):
    folder, links = club
    assert ladder.submit(folder.parent / "bob.zip", link=links["bob"]).accepted
    assert ask(links["bob"], "submissions?file=../../notes.txt", b"hello")[0] == 400
    assert own(links["bob"])["uploads_left"] == 2 and len(own(links["bob"])["submissions"]) == 1


def test_an_upload_that_breaks_off_leaves_nothing_and_can_be_sent_again(club, caplog):
    folder, links = club
    address, secret = re.search(r"//(.*)/#(.*)", links["cy"]).groups()
    with closing(http.client.HTTPConnection(address)) as connection:
        headers = {"Authorization": f"Bearer {secret}", "Content-Length": "9999"}
        connection.request("POST", "/api/submissions?file=bot.zip", b"PK", headers)
        wait_until(lambda: any((folder / "submissions").glob(".*")))
        assert b"still under way" in ask(links["cy"], "submissions", b"x")[1]
    wait_until(lambda: b"needs a bot.py" in ask(links["cy"], "submissions", b"x")[1])
    gc.collect()
    assert not any((folder / "submissions").glob(".*")) and not caplog.records


def test_a_person_who_is_invited_again_keeps_their_link(club):
    folder, links = club
    assert links_of(folder, " bob", "ann") == {"bob": links["bob"], "ann": links["ann"]}
    assert links_of(folder) == links
    for private in ("links.csv", "participants", "submissions", "submissions.json", "logs"):
        assert not (folder / private).stat().st_mode & 0o077
    with pytest.raises(TakenError, match="a bot of the host's"):
        ladder.invite(folder, ["dee", "host"])
    with pytest.raises(NotFoundError, match="is not a ladder"):
        ladder.invite(folder.parent, ["dee"])
    with pytest.raises(AccessError, match="does not know that link"):
        ladder.submit(folder.parent / "bob.zip", link=links["bob"][:-1])


def test_a_damaged_list_of_links_tells_the_page_nothing_of_the_hosts_files(club):
    folder, links = club
    text = (file := folder / "participants/secrets.json").read_text()
    file.write_text(f"{text},")
    answer = ask(links["ann"], "own")
    file.write_text(text)
    assert answer == (500, b"the ladder's list of links is damaged. Tell the host.\n")


def test_a_final_is_a_new_round_robin_of_the_latest_accepted_bots_in_the_sandbox(club, tmp_path):
    folder, links = club
    result = ladder.final(folder, out=tmp_path / "final", blocks=1, replays=0)
    hashes = {
        name: own(links[name])["submissions"][n]["sha256"] for name, n in [("ann", 1), ("bob", 0)]
    }
    assert (result.games, result.sha256) == (2, hashes)
    assert "do not play: 'cy'" in result.warnings[0]
    assert result.warnings[1] == "Submission 3 of 'ann' was refused: 2 plays."
    assert json.loads((tmp_path / "final/tournament.json").read_text())["sandbox"]
    assert not (tmp_path / "final").stat().st_mode & 0o077


def test_a_removed_bot_stays_out_until_it_is_entered_again(club, tmp_path):
    folder = tmp_path / "ladder"
    shutil.copytree(club[0], folder, ignore=shutil.ignore_patterns("*.sqlite*"))
    with (
        closing(sqlite3.connect(club[0] / "tournament.sqlite")) as running,
        closing(sqlite3.connect(folder / "tournament.sqlite")) as copy,
    ):
        running.backup(copy)
    saved = json.loads((folder / "ladder.json").read_text())
    (folder / "ladder.json").write_text(json.dumps(saved | {"web": "127.0.0.1:0"}))
    with pytest.raises(NotFoundError, match=r"no bot 'bobb'.*bob"):
        ladder.serve(out=folder, remove=["bobb"])
    ladder.serve(out=folder, remove=["host", "bob"]).close()
    with pytest.raises(InputError, match="needs two people"):
        ladder.final(folder, out=tmp_path / "final")
    with pytest.raises(TakenError, match="a bot of the host's"):
        ladder.invite(folder, ["host"])
    with ladder.serve(out=folder):
        link = links_of(folder)["bob"]
        assert ranked(folder) == {"ann"} and not own(link)["playing"]
        assert ladder.submit(club[0].parent / "bob.zip", link=link).accepted
        assert own(link)["playing"]
    ladder.serve(entrants={"host": "random"}, out=folder).close()
    assert ranked(folder) == {"ann", "bob", "host"}


def test_a_ladder_keeps_its_rules_and_cannot_be_played_outside_the_sandbox(club):
    folder, _ = club
    with pytest.raises(InputError, match=r"keeps its --move-time, 10\."):
        ladder.serve(TICTACTOE, out=folder, move_time=1)
    with pytest.raises(InputError, match="keeps its env"):
        ladder.serve("classic/connect_four-v3", out=folder)
    with pytest.raises(TakenError, match="another command"):
        ladder.serve(TICTACTOE, out=folder, move_time=10)
    with pytest.raises(InputError, match="ladder"):
        marl_arena.tournament(resume=folder)


def test_with_a_certificate_links_are_https_and_the_command_checks_it(tmp_path):
    cert, key = self_signed(tmp_path)
    with ladder.serve(TICTACTOE, out=tmp_path / "ladder", uploads=0, tls_cert=cert, tls_key=key):
        link, bot = links_of(tmp_path / "ladder", "ann")["ann"], zipped(shell(), tmp_path / "b.zip")
        assert "closed this ladder" in ladder.submit(bot, link=link, tls_ca=cert).reason
        with pytest.raises(ArenaError, match="certificate verify failed"):
            ladder.submit(bot, link=link)


def test_a_ladder_that_cannot_begin_leaves_no_folder(club, tmp_path):
    taken = re.search(r"//(.*)/", club[1]["ann"])[1]
    with pytest.raises(TakenError, match="cannot serve the page"):
        ladder.serve(TICTACTOE, out=tmp_path / "new", web=taken)
    with pytest.raises(InputError, match="hold up the ladder"):
        ladder.serve(TICTACTOE, out=tmp_path / "new", move_time=0)
    assert not (tmp_path / "new").exists()


def test_numpy_is_told_to_keep_to_one_thread_before_it_is_imported(monkeypatch, tmp_path):
    script = """if True:
        import os, sys
        def on_event(event, details):
            if event == "import" and details[0] == "numpy":
                print(os.environ.get("OPENBLAS_NUM_THREADS"), flush=True)
                os._exit(0)
        sys.addaudithook(on_event)
        from marl_arena.cli import main
        main()
    """
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    words = ("ladder", "serve", TICTACTOE, "--out", tmp_path)
    assert run("-c", script, *words, program=sys.executable).out == "1\n"
