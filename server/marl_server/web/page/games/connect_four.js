// Connect four. Each column is one button.

import { html, range } from "../dom.js";
import { hasShape, marksInARow } from "./planes.js";

const FILES = [..."abcdefg"];
const column = (x) => range(6).map((y) => 7 * y + x);

export function connectFour(turn) {
  if (!hasShape(turn, 6, 7, 2)) return;
  const [own, other] = turn.seat === "player_0" ? ["red", "black"] : ["black", "red"];
  const landing = (x, taken) => column(x).findLast((square) => !taken(square));
  const { mine, theirs, last, won } = marksInARow(turn, 4, landing);
  const colour = (square) => (mine[square] ? own : theirs[square] && other);
  const disc = (square) => {
    const marks = [colour(square), square === last && "last", won.includes(square) && "won"];
    return html(["i", ...marks.filter(Boolean)].join("."));
  };
  const choices = FILES.map((key, action) => ({
    action,
    key,
    name: `column ${key}`,
    holds: column(action).map(colour).filter(Boolean).reverse().join(" "),
    content: column(action).map(disc),
  }));
  const player = mine[last] ? "You" : "They";
  return {
    layout: "connect-four",
    grid: { rows: [choices], files: FILES },
    colour: own,
    last: last >= 0 ? `${player} played column ${FILES[last % 7]}.` : undefined,
    outcome: won.length > 0 ? "Four in a row." : turn.earned ? undefined : "The board is full.",
    hint: "Click a column, or press its letter.",
  };
}
