// The game on a seat's page: its board and buttons, and the clicks and keys that play them.
//
// A game is a function from a turn to a drawing, or to nothing if it does not know the observation.
// The turn is the scene, with the env's `kwargs`, the `shape` and `cells` of the observation's first
// leaf, what is `picked` of a move that takes two clicks, and whether the game was `opened` with
// random moves, which the seat did not see. A drawing may have:
//   layout   the class that games.css knows it by
//   grid     a board: `rows` of choices, and the labels of its `files` and `ranks`
//   figure   anything else to look at
//   buttons  the choices below those
//   parse    a function from a typed move to a choice
//   steered  whether a held key, or quick clicks, play move after move
//   colour, last, outcome, amount, hint   its words
// A choice plays an `action`, or else sets what is picked to `pick`. It has a `name`, maybe a `key`.

import { html } from "./dom.js";
import { cartpole } from "./games/cartpole.js";
import { chess } from "./games/chess.js";
import { connectFour } from "./games/connect_four.js";
import { go } from "./games/go.js";
import { particles } from "./games/particles.js";
import { plain } from "./games/plain.js";
import { holdem, leduc, noLimit } from "./games/poker.js";
import { rps } from "./games/rps.js";
import { tictactoe } from "./games/tictactoe.js";

const GAMES = [
  [/^classic\/chess-/, chess],
  [/^classic\/connect_four-/, connectFour],
  [/^classic\/go-/, go],
  [/^classic\/leduc_holdem-/, leduc],
  [/^classic\/rps-/, rps],
  [/^classic\/texas_holdem-/, holdem],
  [/^classic\/texas_holdem_no_limit-/, noLimit],
  [/^classic\/tictactoe-/, tictactoe],
  [/^mpe\//, particles],
  [/^CartPole-/, cartpole],
];
const SYMBOLS = { ArrowLeft: "←", ArrowRight: "→", ArrowDown: "↓", ArrowUp: "↑", " ": "space" };
const STEPS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowDown: [1, 0], ArrowUp: [-1, 0] };

let drawing = {};
let legal = new Set(); // Empty while no move can be made.
let over = true;
let draft = {}; // Of a move: the scene's number, and what was `picked`, `typed` or `refused`.

/** Draws a scene, and says what it shows. `open` is whether a move can be made now. */
export function drawGame({ env, kwargs = {}, picture, hidden, opened }, scene, open) {
  [legal, over] = [new Set(open ? scene.legal : []), scene.kind !== "move"];
  if (draft.number !== scene.number || !open) draft = { number: scene.number };
  const [{ shape, cells } = {}] = scene.observation;
  const turn = { ...scene, ...draft, env, kwargs, picture, hidden, opened, shape, cells, over };
  const [, game] = (cells && GAMES.find(([id]) => id.test(env))) || [];
  drawing = game?.(turn) ?? plain(turn);
  const { layout, grid, figure, buttons, colour, last, outcome, amount, hint } = drawing;
  const moves = buttons && html("div.moves", group("Moves"), buttons.map(button));
  return {
    board: html(`div.game.${layout}`, {}, grid && board(grid), figure, moves),
    colour,
    last,
    outcome: over && !scene.truncated ? outcome : undefined,
    amount,
    hint: legal.size > 0 && hint,
    typed: draft.typed,
    refused: !draft.typed && draft.refused,
  };
}

const group = (name) => ({ role: "group", "aria-label": name });

function board({ rows, files, ranks }) {
  const label = (text) => html("span", { "aria-hidden": "true" }, text);
  // Tab stops once on the board, and the arrow keys go on from there.
  const square = ({ name, holds, content, marks = [], ...choice }, tabindex) =>
    html(
      ["button", ...marks.filter(Boolean)].join("."),
      { ...wiring(choice), "aria-label": holds ? `${name}, ${holds}` : name, tabindex },
      content,
    );
  const line = (row, y) => row.map((choice, x) => square(choice, x + y === 0 ? 0 : -1));
  return html(
    "div.board",
    group("Board"),
    rows.map((row, y) => html("div.rank", {}, ranks && label(ranks[y]), line(row, y))),
    files && html("div.files", {}, ranks && label(""), files.map(label)),
  );
}

function button({ name, key, pressed, ...choice }) {
  const attributes = { ...wiring(choice), "aria-pressed": pressed?.toString() };
  const cap = key && html(name ? "kbd.shortcut" : "kbd", {}, SYMBOLS[key] ?? key);
  return html("button", attributes, name, cap);
}

function wiring({ action, pick }) {
  const idle = pick === undefined ? !legal.has(action) : legal.size === 0;
  // Unlike `disabled`, `aria-disabled` lets a button keep the focus while the others move.
  return { "data-action": action, "data-pick": pick, "aria-disabled": idle && "true" };
}

/** From now on, clicks in `root` and keys call `play(action)`, with legal actions only. */
export function listen(root, play, redraw) {
  function choose({ action, pick }, typed) {
    if (legal.has(Number(action))) return play(Number(action));
    draft = { number: draft.number, picked: pick, refused: !pick && typed };
    redraw();
  }

  root.addEventListener("click", ({ target, detail }) => {
    const chosen = target.closest(".game button");
    // The second click of a double click may begin or finish a move, but not make a whole one.
    const isWhole = chosen?.dataset.action && !draft.picked;
    if (chosen && !(detail > 1 && isWhole && !drawing.steered)) choose(chosen.dataset);
  });

  addEventListener("keydown", (event) => {
    const { key, repeat, ctrlKey, metaKey, altKey } = event;
    if (over || ctrlKey || metaKey || altKey || event.target.matches("input")) return;
    const choices = [drawing.buttons ?? [], drawing.grid?.rows ?? []].flat(2);
    const named = choices.find((choice) => choice.key === key);
    const plays = named || key === "Enter" || key === " ";
    if (plays && repeat && !drawing.steered) return event.preventDefault(); // A held key plays once.
    if (named) choose(named);
    else if (drawing.grid && key in STEPS) moveFocus(root, STEPS[key]);
    else if (legal.size > 0 && type(key, choose)) redraw();
    else return;
    event.preventDefault();
  });
}

function moveFocus(root, [down, right]) {
  const rows = [...root.querySelectorAll(".rank")].map((row) => [...row.querySelectorAll("button")]);
  const y = rows.findIndex((row) => row.includes(document.activeElement));
  const middle = (items) => items[Math.floor(items.length / 2)];
  if (y >= 0) rows[y + down]?.[rows[y].indexOf(document.activeElement) + right]?.focus();
  else if (rows.length > 0) middle(middle(rows)).focus();
}

/** Takes a key of a move that is typed, as "e2e4" is. Returns whether it was one. */
function type(key, choose) {
  const { typed = "" } = draft;
  if (key === "Escape") draft = { number: draft.number };
  else if (drawing.parse && /^[a-z\d-]$/i.test(key)) draft.typed = typed + key.toLowerCase();
  else if (typed && key === "Backspace") draft.typed = typed.slice(0, -1);
  else if (typed && key === "Enter") choose(drawing.parse(typed), typed);
  else return false;
  return true;
}
