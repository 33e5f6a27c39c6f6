// Tic-tac-toe. Upstream counts the squares down each column.

import { range } from "../dom.js";
import { hasShape, marksInARow } from "./planes.js";

const NAMES = [
  ...["top left", "middle left", "bottom left"],
  ...["top middle", "centre", "bottom middle"],
  ...["top right", "middle right", "bottom right"],
];

export function tictactoe(turn) {
  if (!hasShape(turn, 3, 3, 2)) return;
  const [own, other] = turn.seat === "player_1" ? "XO" : "OX";
  const { mine, theirs, last, won } = marksInARow(turn, 3, (action) => action);
  const square = (y, x) => {
    const action = 3 * x + y;
    const holds = mine[action] ? own : theirs[action] && other;
    const marks = [holds, action === last && "last", won.includes(action) && "won"];
    return { action, name: NAMES[action], key: String(3 * y + x + 1), holds, content: holds, marks };
  };
  return {
    layout: "tictactoe",
    grid: { rows: range(3).map((y) => range(3).map((x) => square(y, x))) },
    colour: own,
    last: last >= 0 ? `${mine[last] ? "You" : "They"} took the ${NAMES[last]}.` : undefined,
    outcome: won.length > 0 ? "Three in a row." : turn.earned ? undefined : "The board is full.",
    hint: "Click a square, or press 1 to 9 as on a phone's keypad.",
  };
}
