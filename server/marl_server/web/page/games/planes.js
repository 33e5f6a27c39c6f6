// Reading boards from observations of shape [height, width, planes].

import { range } from "../dom.js";

export const hasShape = ({ shape }, ...wanted) => String(shape) === String(wanted);

/** For each square in C order, whether it is set in this plane. */
export function plane({ shape: [height, width, depth], cells }, z) {
  return range(height * width).map((square) => cells[square * depth + z] === "1");
}

/** The squares that hold something in `now`, and did not in `before`. */
export const gained = (now, before) => range(now.length).filter((n) => now[n] && !before?.[n]);

/**
 * A game in which marks are only added. Plane 0 has the seat's, and plane 1 the opponent's.
 * `landing(action, taken)` is the square that an action fills.
 */
export function marksInARow(turn, length, landing) {
  const [mine, theirs] = [plane(turn, 0), plane(turn, 1)];
  const before = (z) => turn.earlier.length > 0 && plane(turn.earlier.at(-1).observation[0], z);
  const added = [gained(theirs, before(1)), gained(mine, before(0))].find((each) => each.length);
  let last = added?.length === 1 ? added[0] : undefined; // An opening adds several, in any order.
  if (turn.played != null) {
    last = landing(turn.played, (square) => mine[square] || theirs[square]);
    mine[last] = true;
  }
  const won = lines(turn.shape, length).filter((line) =>
    [mine, theirs].some((marks) => line.every((square) => marks[square])),
  );
  return { mine, theirs, last, won: won.flat() };
}

function lines([height, width], length) {
  const inside = ([y, x]) => y < height && x >= 0 && x < width;
  const from = (square, [down, right]) =>
    range(length).map((n) => [Math.floor(square / width) + n * down, (square % width) + n * right]);
  return range(height * width)
    .flatMap((square) => [[0, 1], [1, 0], [1, 1], [1, -1]].map((step) => from(square, step)))
    .filter((line) => line.every(inside))
    .map((line) => line.map(([y, x]) => y * width + x));
}
