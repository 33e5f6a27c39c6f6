"""The server's metrics for Prometheus. They are read when it asks, so a tick pays nothing.

No label holds a name that a client chose, so the number of series is fixed.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from marl.v1.play_pb2 import End
from marl_server.matches.match import Match
from marl_server.state import ServerState

_STATES = ("waiting", "playing", "finished", "stopped", "failed")
_ENDINGS = {End.REASON_FINISHED: "finished", End.REASON_FAILED: "failed"}


def state_of(end: End | None, started: bool = True) -> str:
    """The state of a match or a tournament, as one word."""
    if end:
        return _ENDINGS.get(end.reason, "stopped")
    return "playing" if started else "waiting"


def registry(state: ServerState) -> CollectorRegistry:
    metrics = CollectorRegistry()
    metrics.register(_ServerCollector(state))
    ProcessCollector(registry=metrics)
    return metrics


class _ServerCollector(Collector):
    def __init__(self, state: ServerState) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        server = self._state
        states = (state_of(match.end, match.started) for match in server.matches)
        yield _by_state("marl_matches", "Matches", states)
        yield _by_state(
            "marl_tournaments", "Tournaments", (state_of(t.end) for t in server.tournaments)
        )

        tables = server.tables.list().values()
        entrants = sum(e.present for t in server.tournaments for e in t.entrants.values())
        for name, meaning, value in (
            ("players", "Connected players", sum(map(_connected, server.matches)) + entrants),
            ("workers", "Workers, busy or idle", len(server.pool)),
            ("streams", "Open gRPC streams", server.streams),
            ("tables", "Tables", len(tables)),
            ("table_rows", "Rows in all tables", sum(map(len, tables))),
            ("tournament_games", "Finished games", sum(len(t.games) for t in server.tournaments)),
        ):
            yield GaugeMetricFamily(f"marl_{name}", meaning, value)

        played = server.matches.played()
        yield CounterMetricFamily("marl_steps", "Steps of all matches", played["steps"])
        yield CounterMetricFamily("marl_episodes", "Finished episodes", played["episodes"])
        yield CounterMetricFamily("marl_voided_episodes", "Voided episodes", played["voided"])

        calls = CounterMetricFamily("marl_calls", "Ended gRPC calls", labels=("method", "status"))
        for labels, count in sorted(server.calls.items()):
            calls.add_metric(labels, count)
        yield calls


def _by_state(name: str, meaning: str, states: Iterable[str]) -> Metric:
    gauge, counts = GaugeMetricFamily(name, meaning, labels=("state",)), Counter(states)
    for state in _STATES:
        gauge.add_metric((state,), counts[state])
    return gauge


def _connected(match: Match) -> int:
    return 0 if match.end else sum(player.connected for player in match.roster.players)
