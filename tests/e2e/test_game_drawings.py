"""What the page makes of a seat's observations and actions, against upstream's own state.

The files of page/games/ run in Chromium, on turns from games that are played here.
"""

import json
import random
import re
from collections import Counter, defaultdict, deque

import chess
import mpe2  # noqa: F401  It registers its envs.
import numpy as np
import pettingzoo
import pytest
from gymnasium.spaces import Box
from gymnasium.vector.utils import concatenate, create_empty_array
from pettingzoo.classic.chess.chess_utils import action_to_move
from pettingzoo.classic.go import coords

import marl_server
from marl_server.web.observations import moves_remembered, shown_leaves

pytestmark = pytest.mark.usefixtures("forked")

DRAW = """async ([file, name, turns]) => {
    const game = (await import(`./games/${file}.js`))[name];
    const markup = (_, value) => (value instanceof Element ? value.outerHTML : value);
    const draw = (turn) => game({ ...turn, ...turn.observation[0] });
    return JSON.stringify(JSON.parse(turns).map(draw), markup);
}"""
CHESS_SEEDS = (0, 7, 15)  # Their games have every kind of rare move.


@pytest.fixture(scope="module")
def site(browser):
    with marl_server.serve(web="127.0.0.1:0") as server, browser.new_page() as page:
        page.goto(server.web_url)
        yield page


def drawn(site, game, cases):
    """Each case is a turn and what is expected of it. Gives each drawing with the latter."""
    file, _, name = game.partition(":")
    turns, expected = zip(*cases, strict=True)
    drawings = json.loads(site.evaluate(DRAW, [file, name or file, json.dumps(turns)]))
    return zip(drawings, expected, strict=True)


def turns(id, choose, seed=0, prepare=lambda game: None, **kwargs):
    """Plays an episode. Yields upstream's env and a seat's turn, before each move and at the end.

    `choose(game, legal)` gives the move, which the turn has as its `action`.
    """
    env = pettingzoo.make("aec", id, **kwargs)
    env.reset(seed=seed)
    game, seats = env.unwrapped, env.possible_agents
    prepare(game)
    earlier = {s: deque(maxlen=moves_remembered(env.observation_space(s))) for s in seats}

    def turn(seat, over):
        space, seen = env.observation_space(seat), env.observe(seat)
        actions = range(env.action_space(seat).n)
        legal = np.flatnonzero(seen["action_mask"]).tolist() if isinstance(seen, dict) else actions
        batch = concatenate(space, [seen], create_empty_array(space))
        return {
            "env": id,
            "kwargs": kwargs,
            "seat": seat,
            "actions": [0, len(actions)],
            "observation": shown_leaves(space, batch),
            "earlier": [*earlier[seat]],
            "legal": [] if over else [*legal],
            "over": over,
            "earned": float(env.rewards[seat]),
        }

    while not any([*env.terminations.values(), *env.truncations.values()]):
        now = turn(env.agent_selection, over=False)
        if (action := choose(game, now["legal"])) is None:
            break
        yield game, now | {"action": action}
        earlier[now["seat"]].append(
            {k: now[k] for k in ("observation", "legal")} | {"action": action}
        )
        env.step(action)
    for seat in seats:
        yield game, turn(seat, over=True)


def at_random(seed):
    generator = random.Random(seed)
    return lambda _, legal: generator.choice(legal)


def squares(drawing):
    return {square["name"]: square for row in drawing["grid"]["rows"] for square in row}


def held(drawing):
    return {name: each["holds"] for name, each in squares(drawing).items() if each.get("holds")}


def marked(drawing, mark):
    return {name for name, square in squares(drawing).items() if mark in square["marks"]}


def chess_moves(game, legal):
    return {action_to_move(game.board, a, int(not game.board.turn)): a for a in legal}


def chess_turns(choose, **options):
    for game, turn in turns("classic/chess-v6", choose, **options):
        yield game, turn | {"earlier": []}


def rarity(board, move):
    if board.is_en_passant(move) or board.is_castling(move):
        return "en passant" if board.is_en_passant(move) else "castled"
    return move.promotion and f"made a {chess.piece_name(move.promotion)}"


def with_rare_moves(seed):
    """Random chess for 90 plies, with many pawn moves, and whatever is rare when it can be."""
    generator = random.Random(seed)

    def choose(game, legal):
        board, moves = game.board, chess_moves(game, legal)
        piece = chess.KNIGHT + (seed + sum(bool(move.promotion) for move in board.move_stack)) % 4
        moves = {move: a for move, a in moves.items() if move.promotion in (None, piece)}
        likely = {chess.PAWN: 8, chess.KING: 0.05, chess.ROOK: 0.05}
        weights = [
            500 if rarity(board, m) else likely.get(board.piece_type_at(m.from_square), 3)
            for m in moves
        ]
        return generator.choices([*moves.values()], weights)[0] if board.ply() < 90 else None

    return choose


def test_chess_shows_upstreams_board_last_move_and_check_before_and_after_the_seats_move(site):
    cases, seen = [], Counter()
    for seed in CHESS_SEEDS:
        for game, turn in chess_turns(with_rare_moves(seed)):
            cases.append((turn, (turn["seat"], board := game.board.copy(stack=1))))
            if not turn["over"]:
                (after := board.copy(stack=1)).push(*chess_moves(game, [turn["action"]]))
                cases.append((turn | {"played": turn["action"]}, (turn["seat"], after)))
    for drawing, (seat, board) in drawn(site, "chess", cases):
        own = seat == "player_0"
        assert held(drawing) == {
            chess.square_name(n): f"{chess.COLOR_NAMES[p.color]} {chess.piece_name(p.piece_type)}"
            for n, p in board.piece_map().items()
        }
        assert drawing["colour"] == chess.COLOR_NAMES[own]
        assert drawing["grid"]["rows"][-1][0]["name"] == ("a1" if own else "h8")
        king = chess.square_name(board.king(board.turn))
        assert marked(drawing, "check") == ({king} if board.is_check() else set())
        if board.move_stack:
            move = board.pop()
            assert marked(drawing, "last") == {move.uci()[:2], move.uci()[2:4]}
            assert drawing["last"].startswith("You" if board.turn == own else "They")
            rare = rarity(board, move) or ""
            assert rare in drawing["last"]
            seen[rare, board.turn] += 1
    assert len({kind for kind, _ in seen if "made a" in kind}) == 4
    assert all(seen[kind, side] for kind in ("en passant", "castled") for side in chess.COLORS)


def test_clicks_in_chess_play_exactly_upstreams_legal_moves(site):
    cases = []
    for seed in CHESS_SEEDS:
        for game, turn in chess_turns(with_rare_moves(seed)):
            moves = chess_moves(game, turn["legal"])
            if game.board.ply() % 15 and not any(rarity(game.board, move) for move in moves):
                continue
            offered = defaultdict(dict)  # By what is picked: a square, or the two of a promotion.
            for move, action in moves.items():
                start, end, piece = move.uci()[:2], move.uci()[2:4], move.uci()[4:]
                offered[start][end] = start + end if piece else action
                if piece:
                    offered[start + end][piece] = action
            cases += [(turn | {"picked": picked}, each) for picked, each in offered.items()]
    for drawing, offered in drawn(site, "chess", cases):
        targets = {name: squares(drawing)[name] for name in marked(drawing, "target")}
        choices = {each["key"]: each for each in drawing["buttons"] or ()} or targets
        assert {k: each.get("action", each.get("pick")) for k, each in choices.items()} == offered


@pytest.mark.parametrize(
    ("fen", "moves", "outcome"),
    [
        (chess.STARTING_FEN, "f2f3 e7e5 g2g4 d8h4", "Checkmate."),
        (chess.STARTING_FEN, "g1f3 g8f6 f3g1 f6g8 g1f3 g8f6 f3g1", "The position repeated."),
        ("7k/8/8/p5Q1/P7/8/8/K7 w - - 0 1", "a1b1 h8h7 b1c1 h7h8 g5g6", "Stalemate."),
        ("7k/8/8/8/8/2r5/8/KN6 w - - 0 1", "a1a2 h8h7 b1c3", "Too few pieces are left to mate."),
        ("7k/8/8/8/8/8/8/KR6 w - - 96 80", "a1a2 h8h7 a2a3", "Fifty moves had no capture"),
    ],
)
def test_chess_says_how_the_game_ended(site, fen, moves, outcome):
    script = map(chess.Move.from_uci, moves.split())
    played = chess_turns(
        lambda game, legal: chess_moves(game, legal)[next(script)],
        prepare=lambda game: game.board.set_fen(fen),
    )
    for drawing, _ in drawn(site, "chess", [(turn, None) for _, turn in played][-2:]):
        assert drawing["outcome"].startswith(outcome)


@pytest.mark.parametrize(
    ("size", "games", "most"), [(2, 12, 9), (5, 6, 200), (9, 1, 150), (26, 1, 5)]
)
def test_go_shows_upstreams_stones_captures_last_move_and_count(site, size, games, most):
    def name(point):
        letters = [*"ABCDEFGHJKLMNOPQRSTUVWXYZ", "AA"]
        return f"{letters[point[1]]}{size - point[0]}"

    def state(position, seat):
        colours = {1: "black", -1: "white"}
        stones = {name(n): colours[v] for n, v in np.ndenumerate(position.board) if v}
        score = position.score() if position.is_game_over() else None
        if not position.recent or score is not None:
            return stones, None, score
        colour, point = position.recent[-1]
        player = "You" if seat.startswith(colours[colour]) else "They"
        return stones, f"{player} played {name(point)}." if point else f"{player} passed.", None

    cases = []
    for seed in range(games):

        def choose(game, legal, any_of=at_random(seed), plies=most + seed % 2):  # noqa: B008
            return any_of(game, legal) if game._go.n < plies else None

        for game, turn in turns("classic/go-v6", choose, board_size=size, komi=2.5):
            cases.append((turn, state(game._go, turn["seat"])))
            if not turn["over"]:
                after = game._go.play_move(coords.from_flat(turn["action"]))
                if not after.is_game_over():
                    cases.append((turn | {"played": turn["action"]}, state(after, turn["seat"])))
    for drawing, (stones, last, score) in drawn(site, "go", cases):
        assert held(drawing) == stones
        assert all(name(coords.from_flat(p["action"])) == n for n, p in squares(drawing).items())
        if stones:  # Who passed last on an empty board cannot always be told.
            assert drawing.get("last") == last
        if score is not None:
            black, white = map(float, re.findall(r"\d+(?:\.\d+)?", drawing["outcome"]))
            assert black - white == score


def test_tictactoe_shows_upstreams_marks_where_upstream_draws_them(site):
    cases = [
        (turn, (turn, game.board.squares.copy()))
        for seed in range(20)
        for game, turn in turns("classic/tictactoe-v3", at_random(seed))
    ]
    for drawing, (turn, board) in drawn(site, "tictactoe", cases):
        by_column = [s for column in zip(*drawing["grid"]["rows"], strict=True) for s in column]
        assert [square["action"] for square in by_column] == [*range(9)]
        assert [square["holds"] for square in by_column] == [(False, "X", "O")[n] for n in board]
        assert bool(marked(drawing, "won")) == bool(turn["earned"])


def test_connect_four_shows_upstreams_discs_and_the_last_move(site):
    cases = []
    for seed in range(10):
        last = None
        for game, turn in turns("classic/connect_four-v3", at_random(seed)):
            board = np.reshape(game.board, (6, 7))
            if last:
                cases.append((last | {"played": last["action"]}, (board, last, "You")))
                mover = "You" if last["seat"] == turn["seat"] else "They"
                cases.append((turn, (board, last, mover)))
            last = last if turn["over"] else turn
    for drawing, (board, last, mover) in drawn(site, "connect_four:connectFour", cases):
        columns = [[("", "red", "black")[n] for n in column[::-1] if n] for column in board.T]
        assert [each["holds"].split() for each in drawing["grid"]["rows"][0]] == columns
        assert drawing["last"] == f"{mover} played column {'abcdefg'[last['action']]}."


def poker_state(game, turn):
    """The seat's cards, the common ones, and its stake and the others' in chips."""
    table, index = game.env.game, game.possible_agents.index(turn["seat"])
    own, stakes = table.players[index], [player.in_chips for player in table.players]
    if "leduc" in turn["env"]:
        cards = [[card.rank for card in [each] if card] for each in (own.hand, table.public_card)]
    else:
        suits = dict(zip("SHDC", "♠♥♦♣", strict=True))
        both = own.hand, table.public_cards
        cards = [[c.rank.replace("T", "10") + suits[c.suit] for c in each] for each in both]
    return *map(sorted, cards), stakes.pop(index), stakes


def cards_in(drawing):
    common, hand = drawing["figure"][0].split("Your hand", 1)
    return [sorted(re.findall(r">([^<>]+)</b>", row)) for row in (hand, common)]


@pytest.mark.parametrize(
    ("id", "name"), [("leduc_holdem-v4", "leduc"), ("texas_holdem-v4", "holdem")]
)
def test_limit_poker_tells_the_cards_the_stakes_the_others_move_and_the_end(site, id, name):
    cases, generator = [], random.Random(0)

    def choose(_, legal):
        return generator.choices(legal, [0.2 if action == 2 else 1 for action in legal])[0]

    for seed in range(120):
        last = None
        for game, turn in turns(f"classic/{id}", choose, seed):
            cases.append((turn, (turn, last, poker_state(game, turn))))
            last = last if turn["over"] else turn
    endings = set()
    for drawing, (turn, last, (hand, common, own, [other])) in drawn(site, f"poker:{name}", cases):
        assert cards_in(drawing) == [hand, common]
        stakes = re.findall(r"([\d.]+) big blind", drawing["figure"][1])
        assert [*map(float, stakes)] == [own / 2, other / 2]
        said = last and "{} {}.".format(
            "You" if last["seat"] == turn["seat"] else "They",
            ["called", "raised", "folded", "checked"][last["action"]],
        )
        if not turn["over"]:
            assert drawing.get("last") == said
        elif drawing["outcome"] == "They folded, or checked and had the worse hand.":
            assert said in ("They folded.", "They checked.") and turn["earned"] > 0
        elif "folded" in said:
            assert drawing["outcome"] == said
        else:
            hands = ["theirs was", "the hands were equal", "yours was"][
                1 + int(np.sign(turn["earned"]))
            ]
            assert drawing["outcome"].startswith(f"{said} At the showdown, {hands}")
        endings.add(drawing.get("outcome"))
    assert len(endings) > 8


@pytest.mark.parametrize(
    ("id", "name"), [("texas_holdem-v4", "holdem"), ("texas_holdem_no_limit-v6", "noLimit")]
)
def test_holdem_for_three_tells_the_seats_own_cards_from_the_common_ones(site, id, name):
    cases = [
        (turn, poker_state(game, turn))
        for seed in range(25)
        for game, turn in turns(f"classic/{id}", at_random(seed), seed, num_players=3)
    ]
    for drawing, (hand, common, *_) in drawn(site, f"poker:{name}", cases):
        assert cards_in(drawing) == [hand, common]


def test_rock_paper_scissors_names_upstreams_throws_and_winner(site):
    cases = [
        (turn, (game._moves[game.observe("player_0")].lower(), turn["earned"]))
        for game, turn in turns("classic/rps-v2", at_random(0), num_actions=5, max_cycles=60)
        if turn["seat"] == "player_0" and turn["earlier"]
    ]
    for drawing, (theirs, earned) in drawn(site, "rps", cases):
        assert drawing["last"].lower().endswith(f"they {theirs}.")
        assert {1: "You won", 0: "a tie", -1: "They won"}[earned] in drawing["figure"]


def circles(drawing):
    found = re.findall(r'class="([^"]+)" cx="(\S+)" cy="(\S+)" r="(\S+)"', drawing["figure"][1][0])
    return [(kind, np.array([float(x), -float(y)]), float(r)) for kind, x, y, r in found]


NEAREST = {"num_agent_neighbors": 2, "num_landmark_neighbors": 1}


@pytest.mark.parametrize(
    ("id", "kwargs", "count"),
    [
        ("simple-v3", {}, 1),
        ("simple_spread-v4", {"N": 1}, 1),
        ("simple_spread-v4", {}, 5),
        ("simple_spread-v4", {"N": 7}, 13),
        ("simple_spread-v4", {"N": 5, **NEAREST}, 3),
        ("simple_spread-v4", {"radius": 1.0}, None),
        ("simple_tag-v4", {"num_good": 2, "num_obstacles": 0}, 4),
        ("simple_tag-v4", {"knn_mode": "masked", **NEAREST}, 3),
        ("simple_tag-v4", NEAREST, 3),
        ("simple_adversary-v3", {"N": 3}, 6),
        ("simple_push-v3", {}, 3),
        ("simple_push-v3", NEAREST, 2),
        ("simple_reference-v3", {}, 3),
        ("simple_speaker_listener-v4", {}, 3),
        ("simple_formation-v2", {}, 1),
        ("simple_line-v2", {}, 2),
        ("collect_treasure-v1", {}, 13),
        ("collect_treasure-v1", {"num_deposits": 3, **NEAREST}, 3),
        ("simple_world_comm-v3", {}, None),
        ("simple_world_comm-v3", {"radius": 1.5}, None),
    ],
)
def test_particles_are_drawn_where_upstream_has_them(site, id, kwargs, count):
    cases = []
    for game, turn in turns(f"mpe/{id}", at_random(0), max_cycles=2, **kwargs):
        (own,) = (agent for agent in game.world.agents if agent.name == turn["seat"])
        places = [(e, e.state.p_pos - own.state.p_pos) for e in game.world.entities]
        cases += [(turn, (own, places))] * own.movable
    for drawing, (own, places) in drawn(site, "particles", cases):
        *things, (you, origin, size) = circles(drawing)
        assert (you, size) == ("you", own.size)
        assert len([kind for kind, *_ in things if kind != "goal"]) == count or count is None
        for kind, at, size in things:
            (entity,) = (e for e, place in places if np.allclose(place, at - origin, atol=2e-3))
            if kind == "goal":
                assert entity is own.goal_a
            elif kind.split()[0] in (colours := ["red", "green", "blue"]):
                assert colours[entity.color.argmax()] in kind
            elif kind.startswith("type-"):
                number, name = kind.removeprefix("type-").split()
                field = {"deposit": "d_i", "collector": "holding", "treasure": "type"}[name]
                assert getattr(entity, field) + 1 == int(number) and size == entity.size
            elif size != 0.06:  # That is the size of what the seat cannot tell apart.
                assert kind.replace("obstacle", "landmark") in entity.name and size == entity.size


def test_in_simple_crypto_each_seat_is_told_what_it_knows(site):
    cases = []
    for game, turn in turns("mpe/simple_crypto-v3", at_random(0), max_cycles=3):
        alice = game.world.agents[2]
        goal, key, word = (
            "ABCD"[v.argmax()] for v in (alice.goal_a.color, alice.key, alice.state.c)
        )
        cases.append(
            (turn, (turn["seat"], goal, key, f"They said {word}." * bool(turn["earlier"])))
        )
    for drawing, (seat, goal, key, said) in drawn(site, "particles", cases):
        told = drawing["figure"][0]
        assert (f"say {goal}." in told) == (seat == "alice_0")
        assert (f"key {key}." in told) == (seat != "eve_0")
        assert drawing.get("last", "") == said or seat == "alice_0"


def test_cartpole_leans_as_it_is_observed_to(site):
    observation = shown_leaves(Box(-5, 5, (4,)), np.array([[1.5, 0, np.pi / 6, 0]]))
    ((drawing, _),) = drawn(site, "cartpole", [({"observation": observation}, None)])
    assert re.search(r'd="M1.5 0l0.50\d* -0.86', drawing["figure"])
    assert [button["key"] for button in drawing["buttons"]] == ["ArrowLeft", "ArrowRight"]


def test_any_other_env_has_numbered_buttons_and_at_most_2048_cells(site):
    observation = shown_leaves(Box(0, 1, (3000,), bool), np.ones((1, 3000), bool))
    turn = {"observation": observation, "actions": [-1, 99], "legal": [-1, 70]}
    ((drawing, _),) = drawn(site, "plain", [(turn, None)])
    assert drawing["buttons"] == [{"action": -1, "name": "-1"}, {"action": 70, "name": "70"}]
    assert drawing["figure"].count("<span") == 2048 and "and 952 more" in drawing["figure"]
