"""A team's table, against one that keeps every row whole, and against a search of all its rows."""

from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st

from marl import Rows, Seat, View, batch, spaces
from marl.errors import LimitError
from marl.replay import storage
from marl.replay.adder import NStepFolder, TableLayout, TransitionAdder, join_columns, no_rows
from marl.replay.buffer import ReplayBuffer
from marl.replay.preprocessing import ImagePreprocessor
from marl.replay.samplers import CHUNK_ROWS
from marl.replay.sequences import Window
from marl.replay.transitions import TransitionAssembler, empty, to_columns

VECTOR, SCREEN = Box(0, 255, (3,)), Box(0, 255, (16, 17), np.uint8)
SPACES = [
    VECTOR,
    SCREEN,
    Box(0, 255, (3, 16, 16), np.uint8),
    Box(0, 255, (2, 3, 1), np.float32),
    Box(0, 255, (2, 5), np.uint8),
    Dict({"screen": SCREEN, "speed": VECTOR}),
    Tuple([Discrete(256), Text(3), MultiBinary((2, 2)), Box(0, 255, ())]),
]
STATE = Dict({"clock": Discrete(256), "map": VECTOR})


def noise(space, count, rng):
    leaves = spaces.leaves(space)
    return spaces.nest(
        space, (rng.integers(256, size=(count, *x.shape)).astype(x.dtype) for x in leaves)
    )


def ticks(seats, copies, count, rng, *, turns=False, ending=0.2):
    """Rows as a match gives them: seats die and come late, episodes end or are void."""
    episodes, moves = list(range(copies)), [dict.fromkeys(seats, 0) for _ in range(copies)]
    for _ in range(count):
        given = {name: [] for name in seats}
        for copy, left in enumerate(moves):
            ends, void = rng.random() < ending, rng.random() < 0.2
            state = noise(STATE, 1, rng)
            for name, move in list(left.items()):
                if ends or (move and len(left) > 1 and rng.random() < ending / 2):
                    how = "void" if ends and void else rng.choice(["terminated", "truncated"])
                    given[name].append((copy, episodes[copy], left.pop(name), how, state))
            if ends:
                episodes[copy] += copies
                left |= dict.fromkeys(seats, 0)
                state = noise(STATE, 1, rng)
            for name, move in left.items():
                if rng.random() < 0.7 or (move and not turns):
                    given[name].append((copy, episodes[copy], move, "", state))
                    left[name] += 1
        yield {name: rows_of(seats[name], some, rng) for name, some in given.items() if some}


def rows_of(seat, rows, rng):
    *numbers, states = zip(*rows, strict=True)
    copy, episode, move, how = map(np.array, numbers)
    return Rows(
        seat=seat.name,
        copy=copy.astype(np.int32),
        episode=episode,
        move=move.astype(np.int32),
        observation=noise(seat.observation_space, len(rows), rng),
        mask=rng.random((len(rows), 4)) < 0.5 if seat.masked else None,
        reward=rng.random(len(rows)),
        terminated=how == "terminated",
        truncated=how == "truncated",
        void=how == "void",
        acts=how == "",
        state=batch.concatenate(states),
    )


class WholeRows:
    """Makes a table's rows the plain way, each with all of its observations."""

    def __init__(self, layout, seats, copies):
        self.layout, view = layout, layout.view
        self.views = {s.name: ImagePreprocessor(view, s, copies) for s in seats if view}
        self.seats = {s.name: view.seat(s) if view else s for s in seats}
        self.assemblers = {n: TransitionAssembler(s, copies, STATE) for n, s in self.seats.items()}
        self.folders = {
            name: NStepFolder(layout.n_step, layout.gamma, copies, empty(seat))
            for name, seat in self.seats.items()
        }

    def __call__(self, rows):
        done, states = {name: empty(seat) for name, seat in self.seats.items()}, {}
        for name, own in rows.items():
            some = self.assemblers[name].observe(self.views[name](own) if self.views else own)
            states |= {copy: some[i : i + 1] for i, copy in enumerate(some.copy)}
            some = replace(some, state=None, next_state=None)
            done[name] = self.folders[name].add(some, own.copy[own.void])
        own = {seat.index: to_columns(done[name], seat) for name, seat in self.seats.items()}
        if not self.layout.joint:
            return batch.concatenate(list(own.values()))
        columns = {}
        for name in ("state", "next_state") * self.layout.state:
            each = [spaces.zeros(STATE, 0), *(getattr(states[c], name) for c in sorted(states))]
            columns |= {f"{name}/{key}": array for key, array in batch.concatenate(each).items()}
        return columns | join_columns(own)


def filled(layout, seats, copies, capacity, count, seed=0, exponent=0.0, admit=None, **how):
    """After each tick: the team's table, and the rows that a plain one is given."""
    rng, adder = np.random.default_rng(seed), TransitionAdder(layout, seats, copies, STATE)
    table, whole = (
        ReplayBuffer(capacity, exponent, admit, adder.packing),
        WholeRows(layout, seats, copies),
    )
    table.prepare(no_rows(layout, seats, STATE))
    for rows in ticks({seat.name: seat for seat in seats}, copies, count, rng, **how):
        adder.add(table, rows)
        columns = whole(rows)
        for name, own in rows.items():
            actions = rng.integers(4, size=own.acts.sum())
            adder.acted(name, actions, {})
            whole.assemblers[name].acted(actions, {})
        yield table, columns


@st.composite
def teams(draw, sequences=False):
    joint, masked, count = draw(st.booleans()), draw(st.booleans()), draw(st.integers(1, 3))
    some = st.sampled_from(SPACES)
    observed = [draw(some) for _ in range(count)] if joint else [draw(some)] * count
    frames = draw(st.sampled_from([1, 2, 3, 4]))
    layout = TableLayout(
        joint=joint,
        state=joint and draw(st.booleans()),
        n_step=1 if joint or sequences else draw(st.integers(1, 4)),
        gamma=0.5,
        view=View(frames=frames) if frames > 1 else None,
        sequence_length=draw(st.integers(1, 5)) if sequences else 0,
        burn_in=draw(st.integers(0, 4)) if sequences else 0,
    )
    return {
        "layout": layout,
        "seats": [Seat(f"s{i}", 2 * i, x, Discrete(4), masked) for i, x in enumerate(observed)],
        "copies": draw(st.integers(1, 3)),
        "capacity": draw(st.sampled_from([1, 2, 7, 40])),
        "seed": draw(st.integers(0, 1000)),
        "exponent": draw(st.sampled_from([0.0, 0.6])),
        "turns": not joint and draw(st.booleans()),
        "ending": draw(st.sampled_from([0.05, 0.3, 0.9])),
    }


def assert_same_columns(got, expected):
    assert got.keys() == expected.keys()
    for name, column in expected.items():
        assert (got[name].dtype, got[name].shape) == (column.dtype, column.shape), name
        assert got[name].tobytes() == column.tobytes(), name


def assert_same_draws(table, plain, seed=0):
    assert table.inserted == plain.inserted
    if plain.inserted:
        got, expected = (each.sample(40, np.random.default_rng(seed)) for each in (table, plain))
        assert_same_columns(got.columns, expected.columns)
        np.testing.assert_equal(got[1:], expected[1:])


def reloaded(table):
    copy = ReplayBuffer.from_bytes(data := table.to_bytes())
    assert (copy.to_bytes(), copy.full_bytes) == (data, table.full_bytes)
    return copy


@given(teams(), st.sets(st.integers(0, 24), max_size=2))
@settings(max_examples=60, deadline=None)
def test_what_is_drawn_is_what_a_table_of_whole_rows_gives(team, writes):
    plain = ReplayBuffer(team["capacity"], team["exponent"])
    for tick, (table, columns) in enumerate(filled(**team, count=25)):
        plain.add(columns)
        if tick in writes and plain.inserted:  # A client adds rows of its own.
            own = plain.sample(9, np.random.default_rng(tick)).columns
            own = {n: np.roll(c, 1, axis=-1) if "next" in n else c for n, c in own.items()}
            table.add(own), plain.add(own)
        assert_same_draws(table, plain, tick)
    assert_same_draws(reloaded(table), plain)
    (migrated := reloaded(plain)).pool(table.packing.pools)
    assert_same_draws(reloaded(migrated), plain)


def predecessors(rows):
    """For each row, by its id, that of the row in which some seat made its previous move."""
    prefixes = [name.removesuffix("move") for name in rows if name.endswith("move")]
    made, found = {}, {}
    for row in range(len(rows[prefixes[0] + "move"])):
        for prefix in prefixes:
            if not prefix or rows[prefix + "present"][row]:
                *who, move = (
                    rows[prefix + name][row] for name in ("seat", "copy", "episode", "move")
                )
                made[*who, move] = row
                if move:
                    found[row] = made[*who, move - 1]
    return found


@given(teams(sequences=True))
@settings(max_examples=60, deadline=None)
def test_a_sequence_is_all_that_the_table_holds_of_one_trajectory_around_a_row(team):
    window, plain, added = (
        team["layout"].window,
        ReplayBuffer(team["capacity"], team["exponent"]),
        [],
    )
    for tick, (table, columns) in enumerate(filled(**team, count=25)):
        plain.add(columns)
        added.append(columns)
        if tick % 6 or not plain.inserted:
            continue
        rows = batch.concatenate(added)
        back = {r: p for r, p in predecessors(rows).items() if p >= plain.inserted - len(plain)}
        ahead = {previous: row for row, previous in back.items()}
        single = plain.sample(20, np.random.default_rng(tick))
        expected = [[row] for row in single.ids]
        for steps in expected:
            for _ in range(window.burn_in):
                steps.insert(0, back.get(steps[0], -1))
            for _ in range(window.length - 1):
                steps.append(ahead.get(steps[-1], -1))
        padded = batch.apply(lambda c: np.concatenate([c, np.zeros_like(c[:1])]), rows)
        for each in table, reloaded(table):
            got = each.sample(20, np.random.default_rng(tick), window)
            np.testing.assert_equal(got[1:], (*single[1:3], np.array(expected) >= 0))
            assert_same_columns(got.columns, batch.take(padded, np.ravel(expected)))


PLAYER = Seat("a", 0, SCREEN, Discrete(4))
STACKED = TableLayout(view=View(frames=4), n_step=3, gamma=0.5)


def test_a_row_takes_little_more_than_one_frame_in_memory_and_in_its_file():
    *_, (table, _) = filled(STACKED, [PLAYER], 4, 1000, 700, ending=0.01)
    frame, others = 16 * 17, 73
    assert table.inserted > 2500 and table.row_bytes > 8 * frame
    assert table.full_bytes < 1000 * (1.1 * frame + others)
    assert len(table.to_bytes()) < 1.05 * table.full_bytes


@pytest.mark.parametrize("window", [None, Window(1, 2)])
def test_a_draw_is_the_same_in_chunks(monkeypatch, window):
    layout = TableLayout(view=View(frames=2), sequence_length=2)
    *_, (table, _) = filled(layout, [replace(PLAYER, observation_space=VECTOR)], 2, 20, 20)
    chunked = table.sample(CHUNK_ROWS + 5, np.random.default_rng(0), window)
    monkeypatch.setattr("marl.replay.columns.CHUNK_ROWS", 10**6)
    whole = table.sample(len(chunked.ids), np.random.default_rng(0), window)
    assert_same_columns(chunked.columns, whole.columns)


def test_short_episodes_are_counted_and_what_cannot_be_is_refused_with_no_row_lost():
    def admit(capacity, row_bytes):
        if row_bytes > 450:
            raise LimitError("too large")

    plain = ReplayBuffer(200)
    with pytest.raises(LimitError, match="last observations of its episodes, too large"):
        for table, columns in filled(STACKED, [PLAYER], 2, 200, 500, admit=admit, ending=0.5):  # noqa: B007
            plain.add(columns)
    assert 400 * 200 < table.full_bytes <= 450 * 200
    with pytest.raises(LimitError):
        table.add(plain.sample(50, np.random.default_rng(0)).columns)
    assert_same_draws(table, plain)


def test_a_snapshot_is_of_one_moment_while_observations_are_freed_and_overwritten(monkeypatch):
    monkeypatch.setattr(storage, "_PIECE_BYTES", 50)  # Which cuts through rows.
    playing = filled(STACKED, [PLAYER], 2, 20, 100)
    table, _ = next(each for tick, each in enumerate(playing) if tick == 40)
    before = reloaded(table).to_bytes()
    with table.snapshot() as snapshot:
        for _ in playing:
            pass
        assert snapshot.to_bytes() == before != table.to_bytes()
