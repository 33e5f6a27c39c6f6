// Go, on a board of any size. An action is a point in C order, and the one after them passes.

import { html, range } from "../dom.js";
import { gained, hasShape, plane } from "./planes.js";

const LETTERS = "ABCDEFGHJKLMNOPQRSTUVWXYZ"; // By custom there is no I.
const WIDEST_FOR_ONE_TAP = 9;

export function go(turn) {
  const [size] = turn.shape;
  if (!hasShape(turn, size, size, 17)) return;
  const pass = size * size;
  const [own, other] = plane(turn, 16)[0] ? ["white", "black"] : ["black", "white"];
  const files = range(size).map((x) => (LETTERS[Math.floor(x / 25) - 1] ?? "") + LETTERS[x % 25]);
  const names = range(pass).map((n) => files[n % size] + (size - Math.floor(n / size)));

  // Planes 0 and 1 are the stones of whoever moved last, and of the other. 2 and 3 are those of
  // a move before, so the other way round, and so on.
  let [mover, waiter] = movedLast(turn) ? [own, other] : [other, own];
  const [movers, waiters] = [plane(turn, 0), plane(turn, 1)];
  const stones = range(pass).map((n) => (movers[n] ? mover : waiters[n] ? waiter : null));
  let last = gained(movers, plane(turn, 3))[0] ?? pass;
  const bothPassed = last === pass && gained(plane(turn, 2), plane(turn, 5)).length === 0;
  if (turn.played != null) {
    [mover, last] = [own, turn.played];
    if (last !== pass) place(stones, last, own, size);
  }

  // A finger is wider than the points of a large board, so the first tap only aims.
  const aims = size > WIDEST_FOR_ONE_TAP && matchMedia("(pointer: coarse)").matches;
  const legal = new Set(turn.legal);
  const point = (n) => ({
    ...(aims && legal.has(n) && turn.picked !== names[n] ? { pick: names[n] } : { action: n }),
    name: names[n],
    holds: stones[n],
    content: html(stones[n] ? `i.${stones[n]}` : "i"),
    marks: [n === last && "last", turn.picked === names[n] && "picked"],
  });
  const begun = mover === own || own === "white" || turn.earlier.length > 0 || turn.opened;
  const player = mover === own ? "You" : "They";
  const move = last === pass ? "passed" : `played ${names[last]}`;
  return {
    layout: `go.as-${own}`,
    grid: {
      rows: range(size).map((y) => range(size).map((x) => point(y * size + x))),
      files,
      ranks: range(size).map((y) => size - y),
    },
    buttons: [{ name: "Pass", action: pass }],
    parse: (typed) => ({ action: [...names, "PASS"].indexOf(typed.toUpperCase()) }),
    colour: own,
    last: begun && !(turn.over && bothPassed) ? `${player} ${move}.` : undefined,
    outcome: bothPassed ? count(stones, size, turn.kwargs.komi ?? 7.5) : undefined,
    hint: aims
      ? "Tap a point, and again to play it."
      : `Click a point, or type one such as ${names[0]}, or “pass”, and Enter.`,
  };
}

/** Whether the seat made the last move, as it may have in a final observation. */
function movedLast(turn) {
  if (!turn.over || turn.earlier.length === 0) return false;
  const { observation, action } = turn.earlier.at(-1);
  const before = plane(observation[0], 1);
  return plane(turn, 0).every((stone, n) => stone === (before[n] || n === action));
}

function neighbours(n, size) {
  const beside = [n % size > 0 && n - 1, n % size < size - 1 && n + 1, n - size, n + size];
  return beside.filter((m) => m !== false && m >= 0 && m < size * size);
}

/** The points that join this one and hold the same, and what they touch. */
function region(stones, start, size) {
  const [points, touches] = [new Set([start]), new Set()];
  for (const point of points) {
    for (const n of neighbours(point, size)) {
      if (stones[n] === stones[start]) points.add(n);
      else touches.add(stones[n]);
    }
  }
  return { points, touches };
}

function place(stones, point, colour, size) {
  stones[point] = colour;
  for (const n of neighbours(point, size)) {
    if (!stones[n] || stones[n] === colour) continue;
    const { points, touches } = region(stones, n, size);
    if (!touches.has(null)) for (const captured of points) stones[captured] = null;
  }
}

/** As upstream counts: every stone is alive, and empty points are those of their only neighbour. */
function count(stones, size, komi) {
  const owners = stones.map((stone, n) => {
    const [first, second] = stone ? [stone] : region(stones, n, size).touches;
    return second ? null : first;
  });
  const area = (colour) => owners.filter((owner) => owner === colour).length;
  return `Both passed. Black has ${area("black")}, and white ${area("white") + komi} with komi.`;
}
