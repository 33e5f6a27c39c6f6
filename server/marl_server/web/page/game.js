// The game on a seat's page: its board and buttons, and the clicks and keys that play them.

import { html } from "./dom.js";
import { plain } from "./games/plain.js";

/** Each takes a turn, and returns a drawing, or nothing if the observation is not one it knows. */
const GAMES = [];
const SYMBOLS = { ArrowLeft: "←", ArrowRight: "→", ArrowDown: "↓", ArrowUp: "↑", " ": "space" };

let legal = new Set(); // Empty while no move can be made.
let drawing = {};
let draft = {}; // A move that is half made: the scene's number, and what was `picked` or `typed`.

/**
 * Draws a scene, and says in the game's own words what it shows. Any of the words may be missing.
 * `open` is whether a move can be made now.
 */
export function drawGame({ env, kwargs, picture, hidden }, scene, open) {
  legal = new Set(open ? scene.legal : []);
  if (draft.scene !== scene.number || !open) draft = { scene: scene.number };
  const [{ shape, cells } = {}] = scene.observation;
  const turn = { earlier: [], ...scene, ...draft, env, kwargs, picture, hidden, shape, cells, legal };
  const [, game] = (cells && GAMES.find(([id]) => id.test(env))) || [];
  drawing = game?.(turn) ?? plain(turn);
  const { board, buttons = [], layout = "plain", colour, last, outcome, amount, hint } = drawing;
  const moves = html("div.moves", { role: "group", "aria-label": "Moves" }, buttons.map(button));
  return {
    board: html(`div.game.${layout}`, {}, board, buttons.length > 0 && moves),
    colour,
    last,
    outcome: scene.kind === "result" && !scene.truncated ? outcome : undefined,
    amount,
    hint: legal.size > 0 ? hint : undefined,
  };
}

/** A button plays an `action`, or else it sets what is picked. */
function button({ name, action, pick, key }) {
  // Unlike `disabled`, `aria-disabled` lets a button keep the focus while the others move.
  const idle = pick === undefined && !legal.has(action);
  const attributes = { "data-action": action, "data-pick": pick, "aria-disabled": idle && "true" };
  return html("button", attributes, name, key && html("kbd", {}, SYMBOLS[key] ?? key));
}

/** From now on, clicks in `root` and keys call `play(action)`, with legal actions only. */
export function listen(root, play, redraw) {
  function choose({ action, pick }) {
    if (legal.has(Number(action))) return play(Number(action));
    if (legal.size > 0 && pick !== undefined) draft.picked = pick;
    redraw();
  }

  root.addEventListener("click", ({ target, detail }) => {
    const chosen = target.closest(".game button");
    if (chosen && (detail < 2 || drawing.steered)) choose(chosen.dataset);
  });

  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { key, repeat } = event;
    const named = drawing.buttons?.find((each) => each.key === key);
    if (named) {
      if (!repeat || drawing.steered) choose(named);
    } else if (legal.size > 0 && type(key, choose)) redraw();
    else if (!(drawing.arrows?.(key) || (repeat && key === "Enter"))) return;
    event.preventDefault();
  });
}

/** Takes a key of a move that is typed, as "e2e4" is. Returns whether it was one. */
function type(key, choose) {
  const { typed = "" } = draft;
  if (key === "Escape") draft = { scene: draft.scene };
  else if (drawing.parse && /^[a-z\d-]$/i.test(key)) draft.typed = typed + key.toLowerCase();
  else if (typed && key === "Backspace") draft.typed = typed.slice(0, -1);
  else if (typed && key === "Enter") {
    draft.typed = "";
    choose(drawing.parse(typed) ?? {});
  } else return false;
  return true;
}
