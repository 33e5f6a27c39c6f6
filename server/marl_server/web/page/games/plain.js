// Any other env: its picture or the seat's observation, and a button for each action.

import { html } from "../dom.js";
import { observation } from "../observation.js";

const MOST_BUTTONS = 64; // With more actions than this, only the legal ones are shown.

export function plain(turn) {
  const [[first, beyond], { names, typed }] = [turn.actions, turn];
  const all = () => Array.from({ length: beyond - first }, (_, n) => first + n);
  const shown = beyond - first > MOST_BUTTONS ? [...turn.legal] : all();
  const board = turn.picture ? html("img", { src: turn.picture, alt: "The game" }) : observed(turn);
  if (names?.length) {
    // A key is a place in the row of buttons, whatever the action's number.
    const key = (n) => (n < 9 ? String(n + 1) : undefined);
    const buttons = shown.map((action, n) => ({ action, name: names[action - first], key: key(n) }));
    return { board, buttons, hint: "Click a move, or press its key." };
  }
  if (first >= 0 && beyond <= 10) {
    const buttons = shown.map((action) => ({ action, key: String(action) }));
    return { board, buttons, hint: "Click a move, or press its key." };
  }
  return {
    board,
    buttons: shown.map((action) => ({ action, name: String(action) })),
    parse: (action) => ({ action }),
    hint: ["Click a move, or type its number and Enter. ", typed && html("kbd", {}, typed)],
  };
}

function observed(turn) {
  return html(
    "section.observation",
    {},
    html("h2", {}, "What your seat observes"),
    observation(turn.observation),
    turn.hidden && html("small", {}, "There is no picture, since it could reveal what is hidden."),
  );
}
