"""What a match keeps of its results, and under which names."""

import asyncio
import json

import numpy as np
import pytest

from marl.errors import LimitError
from marl.wire.tensors import decode_tensor
from marl_server.envs.interface import Episodes
from marl_server.limits import Limits
from marl_server.matches.results import MOST_NAMES, NAME_LENGTH, EpisodeResults


def finished(count, seats=1, infos=()):
    numbers, zeros = np.arange(count), np.zeros(count)
    return Episodes(numbers, numbers, np.zeros((count, seats)), zeros, dict.fromkeys(infos, zeros))


def pages(results, cursor=0):
    while True:
        yield (page := results.page(cursor))
        if not page.more:
            return
        cursor = page.cursor


@pytest.fixture
def waiting(stage, monkeypatch):
    """A followed match that waits for its reader, and the task that plays it."""
    monkeypatch.setattr(stage.matches, "_limits", Limits(results_bytes=2000))
    match = stage.create("Counter", copies=20, episodes=200, record=True, followed=True)
    playing = stage.call(asyncio.create_task, stage.seat().play_out())

    async def until_full():
        while not match.ticks.results.full:
            await asyncio.sleep(0)

    stage.wait(until_full())
    return match, playing


def test_a_followed_match_waits_for_its_reader_and_loses_nothing(stage, waiting):
    match, playing = waiting
    stage.create("Counter", name="other", episodes=50)
    stage.play_out(stage.seat(match="other"))
    assert match.status().episodes == 20

    async def follow():
        records, cursor = [], 0
        while len(records) < 200:
            *_, last = read = list(pages(match.ticks.results, cursor))
            records, cursor = records + [r for page in read for r in page.records], last.cursor
            await asyncio.sleep(0)
        return records

    assert [json.loads(line)["episode"] for line in stage.wait(follow())] == list(range(200))
    stage.wait(playing)
    with pytest.raises(LimitError, match="are gone"):
        match.ticks.results.page(0)


def test_a_match_that_waits_for_its_reader_still_gives_snapshots_and_drains(stage, waiting):
    match, playing = waiting
    assert stage.wait(match.snapshot()).episodes == 20
    stage.call(match.drain)
    stage.wait(playing)
    assert stage.wait(match.snapshot()).episodes == 20


def test_one_tick_is_kept_whole_however_far_it_is_over_the_limit():
    results = EpisodeResults(Limits(results_bytes=100))
    records = [str(number) * 50 for number in range(30)]
    results.add_episodes(1, finished(30), records)
    assert results.page(0).records == records
    results.add_episodes(2, finished(30), records)
    assert results.page(31).records == records
    with pytest.raises(LimitError, match="before the cursor 31"):
        results.page(30)


def test_many_episodes_of_one_tick_come_in_pages_that_any_client_takes():
    results = EpisodeResults(Limits())
    results.add_episodes(1, finished(20_000, seats=50), [])
    read = list(pages(results))
    assert max(page.ByteSize() for page in read) < 2 << 20
    numbers = [decode_tensor(some.episode) for page in read for some in page.episodes]
    assert np.concatenate(numbers).tolist() == list(range(20_000))


def test_long_names_are_shortened_and_stay_apart():
    results, names = EpisodeResults(Limits()), [f"{'x' * 9999}{n}{'y' * 999}_loss" for n in (1, 2)]
    results.add_metrics(1, "a", dict.fromkeys(names, 1.0))
    results.add_episodes(1, finished(1, infos=[("a", name) for name in names]), [])
    page = results.page(0)
    stored = sorted(page.metrics[0].values)
    assert stored == sorted(info.name for info in page.episodes[0].infos)
    assert [(len(name), name[-5:]) for name in stored] == [(NAME_LENGTH, "_loss")] * 2
    assert ["is shortened" in text for text in results.warnings.values()] == [True, True]


def test_a_seat_with_too_many_names_keeps_its_first_and_crowds_out_nobody():
    results = EpisodeResults(Limits())
    results.add_metrics(1, "a", {"loss": 1.0})
    results.add_metrics(2, "a", {f"{number}": 0.0 for number in range(2 * MOST_NAMES)})
    results.add_metrics(3, "a", {"loss": 2.0, "new": 0.0})
    results.add_metrics(3, "b", {"new": 3.0})
    _, many, own, other = (metrics.values for metrics in results.page(0).metrics)
    assert (len(many), own, other) == (MOST_NAMES - 1, {"loss": 2.0}, {"new": 3.0})
    assert "are left out" in results.warnings["many names of metrics"]
