from types import SimpleNamespace

from marl.v1 import play_pb2 as pb
from marl_server.tournaments.player import Clock


class Watch:
    """A clock, and a loop whose time passes when the test says so."""

    def __init__(self, **rule):
        self.now, self._timers, self.late = 0.0, {}, []
        self.clock = Clock(pb.Clock(**rule) if rule else None, self, self.late.append)

    def time(self):
        return self.now

    def call_later(self, seconds, callback, *arguments):
        self._timers[key := object()] = self.now + seconds, lambda: callback(*arguments)
        return SimpleNamespace(cancel=lambda: self._timers.pop(key, None))

    def elapse(self, seconds, *, stalled=False):
        end = self.now + seconds
        while due := [key for key, (at, _) in self._timers.items() if at <= end]:
            at, callback = self._timers.pop(due[0])
            self.now = end if stalled else at
            callback()
        self.now = end

    def move(self, episode, seconds):
        """Whether a move that takes so long is in time."""
        self.late.clear()
        self.clock.time_move(episode)
        self.elapse(seconds)
        self.clock.stop()
        return not self.late


def test_slow_moves_draw_on_the_reserve_and_quick_ones_add_nothing():
    watch = Watch(move_seconds=1, reserve_seconds=5)
    assert [watch.move(0, seconds) for seconds in (4, 0, 0, 2.5, 1.6)] == [True] * 4 + [False]
    assert watch.late == ["no move in 1.5 s"]


def test_each_game_has_a_whole_reserve():
    watch = Watch(move_seconds=1, reserve_seconds=5)
    assert [watch.move(0, 5.9), watch.move(1, 5.9), watch.move(2, 6.1)] == [True, True, False]


def test_without_a_rule_only_loading_is_timed():
    watch = Watch()
    assert watch.move(0, 1e6)
    watch.clock.time_loading(3)
    watch.elapse(3)
    assert watch.late == ["not ready in 3 s"]


def test_a_server_that_stood_still_reads_the_answer_and_takes_nothing_from_the_next_move():
    watch = Watch(move_seconds=1)
    watch.clock.time_move(0)
    watch.elapse(600, stalled=True)
    assert not watch.late
    watch.clock.stop()
    assert watch.move(0, 0.9)


def test_a_sleeper_is_late_once_the_server_has_listened_for_its_time():
    watch = Watch(move_seconds=1)
    watch.clock.time_move(0)
    watch.elapse(0.5)
    watch.elapse(600, stalled=True)
    watch.elapse(0.48)
    assert not watch.late
    watch.elapse(0.03)
    assert watch.late


def test_an_answer_that_came_in_a_stall_at_the_last_moment_is_read():
    watch = Watch(move_seconds=0.1)
    watch.clock.time_move(0)
    watch.elapse(0.099)
    watch.elapse(0.3, stalled=True)
    watch.elapse(0.02)
    assert not watch.late


def test_stalls_that_end_before_the_deadline_take_next_to_nothing_from_the_reserve():
    watch = Watch(move_seconds=0.1, reserve_seconds=60)
    for _ in range(100):
        watch.clock.time_move(0)
        watch.elapse(0.4, stalled=True)
        watch.clock.stop()
    assert watch.move(0, 60)


def test_a_stall_is_not_counted_as_start_up_time():
    watch = Watch()
    watch.clock.time_loading(60)
    watch.elapse(59, stalled=True)
    watch.elapse(59)
    assert not watch.late


def test_a_persons_time_runs_from_when_the_move_is_shown_which_must_not_take_for_ever():
    watch = Watch(move_seconds=1, reserve_seconds=5)
    watch.clock.show_within = 10
    watch.clock.time_move(0)
    watch.elapse(9)
    assert watch.clock.show() == 6
    watch.elapse(2)
    assert round(watch.clock.show(), 3) == 4
    watch.clock.stop()
    assert watch.move(0, 9.9) and not watch.move(0, 10.1)
    assert watch.late == ["it was away for over 10 s"]
