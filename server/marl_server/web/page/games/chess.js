// Chess. Observations and actions are both from the seat's side, so here a square is 8 * y + x,
// where y counts from the seat's own first rank, and x from the a-file. Its pieces are upper case.

import { range } from "../dom.js";
import { gained, hasShape, plane } from "./planes.js";

const KINDS = "PNBRQKpnbrqk"; // In the order of their planes.
const NAMES = { p: "pawn", n: "knight", b: "bishop", r: "rook", q: "queen", k: "king" };
const GLYPHS = { p: "♟\ufe0e", n: "♞", b: "♝", r: "♜", q: "♛", k: "♚" }; // FE0E: not as an emoji.
const START = [..."RNBQKBNRPPPPPPPP", ...Array(32).fill(""), ..."pppppppprnbqkbnr"];
// Steps as [x, y], in the order in which actions count them.
const LINES = [[-1, -1], [-1, 0], [-1, 1], [0, -1], [0, 1], [1, -1], [1, 0], [1, 1]];
const JUMPS = [[-2, -1], [-2, 1], [-1, -2], [-1, 2], [1, -2], [1, 2], [2, -1], [2, 1]];

const isMine = (piece) => /[A-Z]/.test(piece);
const kindOf = (piece) => piece.toLowerCase();

export function chess(turn) {
  if (!hasShape(turn, 8, 8, 111)) return;
  const isBlack = plane(turn, 4)[0];
  const [own, other] = isBlack ? ["black", "white"] : ["white", "black"];
  const name = (square) => "abcdefgh"[square % 8] + (isBlack ? 8 - (square >> 3) : 1 + (square >> 3));

  let [before, board] = [position(turn, 1), position(turn, 0)];
  if (turn.played != null) [before, board] = [board, after(board, decode(turn.played, board))];
  const last = moveBetween(before, board);
  const toMove = !last || !isMine(board[last.to]); // Whether the seat is.
  const checked = inCheck(board, toMove) ? board.indexOf(toMove ? "K" : "k") : -1;

  const moves = (turn.played == null ? turn.legal : []).map((action) => decode(action, board));
  const path = ({ from, to }) => name(from) + name(to);
  const { picked = "" } = turn; // A square, or the two of a promotion.
  const onward = moves.filter(({ from }) => picked.startsWith(name(from)));
  const square = (n) => {
    const [piece, move] = [board[n], onward.find(({ to }) => to === n)];
    const colour = piece && (isMine(piece) ? own : other);
    const pick = move ? path(move) : moves.some(({ from }) => from === n) ? name(n) : undefined;
    return {
      ...(move && !move.promotion ? { action: move.action } : { pick }),
      name: name(n),
      holds: piece && `${colour} ${NAMES[kindOf(piece)]}`,
      content: GLYPHS[kindOf(piece)],
      marks: [
        colour,
        [last?.from, last?.to].includes(n) && "last",
        picked.includes(name(n)) && "picked",
        move && "target",
        n === checked && "check",
      ],
    };
  };
  const promotions = [..."qrbn"].flatMap((key) =>
    onward
      .filter((move) => path(move) === picked && move.promotion === key)
      .map(({ action }) => ({ action, key, name: NAMES[key] })),
  );
  const [xs, ys] = [isBlack ? range(8).reverse() : range(8), range(8).reverse()];
  return {
    layout: "chess",
    grid: {
      rows: ys.map((y) => xs.map((x) => square(8 * y + x))),
      files: xs.map((x) => name(x)[0]),
      ranks: ys.map((y) => name(8 * y)[1]),
    },
    buttons: promotions.length > 0 && promotions,
    parse(typed) {
      const text = typed.replace("-", "");
      const move = moves.find((each) => path(each) + each.promotion === text);
      return move ?? (moves.some((each) => path(each) === text) ? { pick: text } : {});
    },
    colour: own,
    last: last && said(last, before, board, name) + (checked >= 0 && !turn.over ? " Check." : ""),
    outcome: turn.over ? ending(turn, board, toMove) : undefined,
    hint:
      promotions.length > 0
        ? "Choose what the pawn becomes."
        : `Click a piece and then a square, or type a move such as ${name(12)}${name(28)} and Enter.`,
  };
}

/** The board this many moves ago. Upstream's history is empty for the starting position. */
function position(turn, age) {
  const board = Array(64).fill("");
  [...KINDS].forEach((piece, z) => {
    for (const cell of gained(plane(turn, 7 + 13 * age + z))) {
      const square = cell ^ 56; // The observation's first row is the farthest rank.
      // A pawn that has just gone two squares is put on its first rank.
      const shift = piece === "P" && square < 8 ? 24 : piece === "p" && square >= 56 ? -24 : 0;
      board[square + shift] = piece;
    }
  });
  return board.includes("K") ? board : START;
}

/** Each square has 73 actions: 56 along lines, 8 jumps, and 9 promotions to less than a queen. */
function decode(action, board) {
  const [origin, way] = [Math.floor(action / 73), action % 73];
  const from = 8 * (origin % 8) + (origin >> 3);
  let step = [Math.floor((way - 64) / 3) - 1, 1];
  if (way < 56) step = LINES[way % 8].map((unit) => unit * (1 + (way >> 3)));
  else if (way < 64) step = JUMPS[way - 56];
  const to = from + step[0] + 8 * step[1];
  const promotion = way >= 64 ? "nbr"[(way - 64) % 3] : board[from] === "P" && to >= 56 ? "q" : "";
  return { action, from, to, promotion };
}

function after(board, { from, to, promotion }) {
  const next = board.with(from, "").with(to, promotion?.toUpperCase() || board[from]);
  if (board[from] === "P" && !board[to]) next[to - 8] = ""; // It may have taken en passant.
  if (board[from] === "K" && Math.abs(to - from) === 2) {
    [next[to > from ? 7 : 0], next[(from + to) / 2]] = ["", "R"];
  }
  return next;
}

function moveBetween(before, board) {
  const changed = range(64).filter((n) => before[n] !== board[n]);
  // In castling, the move is the king's.
  const moved = (squares, pieces) => squares.find((n) => kindOf(pieces[n]) === "k") ?? squares[0];
  const to = moved(changed.filter((n) => board[n]), board);
  const left = changed.filter((n) => !board[n] && isMine(before[n]) === isMine(board[to]));
  return to === undefined ? undefined : { from: moved(left, before), to };
}

function said({ from, to }, before, board, name) {
  const [player, kind] = [isMine(board[to]) ? "You" : "They", kindOf(before[from])];
  if (kind === "k" && Math.abs(to - from) === 2) {
    return `${player} castled ${to > from ? "kingside" : "queenside"}.`;
  }
  const inPassing = kind === "p" && !before[to] && from % 8 !== to % 8;
  const path = name(from) + (before[to] || inPassing ? "×" : "–") + name(to);
  const promoted = board[to] === before[from] ? "" : ` and made a ${NAMES[kindOf(board[to])]}`;
  return `${player} played ${NAMES[kind]} ${path}${inPassing ? " en passant" : promoted}.`;
}

/** Where a piece could go if its king did not matter, but for castling and en passant. */
function reach(board, from) {
  const [kind, ahead] = [kindOf(board[from]), isMine(board[from]) ? 1 : -1];
  const steps = {
    p: LINES.filter(([, y]) => y === ahead),
    n: JUMPS,
    b: LINES.filter(([x, y]) => x && y),
    r: LINES.filter(([x, y]) => !(x && y)),
  };
  const isHome = kind === "p" && from >> 3 === (ahead > 0 ? 1 : 6);
  return (steps[kind] ?? LINES).flatMap(([right, up]) => {
    const squares = [];
    for (let n = 1; n <= ("brq".includes(kind) ? 7 : isHome && !right ? 2 : 1); n++) {
      const [x, y] = [(from % 8) + n * right, (from >> 3) + n * up];
      const found = x >= 0 && x < 8 ? board[8 * y + x] : undefined;
      if (found === undefined || (found && isMine(found) === isMine(board[from]))) break;
      if (kind !== "p" || Boolean(found) === Boolean(right)) squares.push(8 * y + x);
      if (found) break;
    }
    return squares;
  });
}

const pieces = (board, mine) => range(64).filter((n) => board[n] && isMine(board[n]) === mine);

function inCheck(board, mine) {
  const king = board.indexOf(mine ? "K" : "k");
  return pieces(board, !mine).some((from) => reach(board, from).includes(king));
}

function ending(turn, board, toMove) {
  const canMove = pieces(board, toMove).some((from) =>
    reach(board, from).some((to) => !inCheck(after(board, { from, to }), toMove)),
  );
  if (!canMove) return inCheck(board, toMove) ? "Checkmate." : "Stalemate.";
  if (turn.earned) return;
  const rest = range(64).filter((n) => /[^k]/i.test(board[n]));
  const kinds = rest.map((n) => kindOf(board[n])).join("");
  const shades = new Set(rest.map((n) => (n + (n >> 3)) % 2));
  if (/^(n|b*)$/.test(kinds) && shades.size < 2) return "Too few pieces are left to mate.";
  const [cell] = gained(plane(turn, 5)); // Its square counts the moves since a capture or a pawn's.
  const quiet = plane(turn, 4)[0] ? cell : cell ^ 56;
  return quiet >= 49 ? "Fifty moves had no capture and no pawn's move." : "The position repeated.";
}
