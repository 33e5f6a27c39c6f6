// Any other env: its picture or the seat's observation, and a button for each action.

import { html, range } from "../dom.js";
import { observation } from "./observation.js";

const MOST_BUTTONS = 64; // With more actions than this, only the legal ones are shown.

export function plain(turn) {
  const figure = turn.picture ? html("img", { src: turn.picture, alt: "The game" }) : observed(turn);
  return { layout: "plain", figure, hint: "Click a move, or press its key.", ...controls(turn) };
}

function controls({ actions: [first, beyond], legal, names = [] }) {
  const shown = beyond - first > MOST_BUTTONS ? legal : range(beyond - first).map((n) => first + n);
  if (names.length > 0) {
    const keys = keysFor(names);
    const named = (action) => ({ action, name: names[action - first], key: keys[action - first] });
    return { buttons: shown.map(named) };
  }
  if (first >= 0 && beyond <= 10) {
    return { buttons: shown.map((action) => ({ action, key: String(action) })) };
  }
  return {
    buttons: shown.map((action) => ({ action, name: String(action) })),
    parse: (action) => ({ action }),
    hint: "Click a move, or type its number and Enter.",
  };
}

/** For each name, its arrow if it is a direction, or else its first character that is still free. */
function keysFor(names) {
  const arrows = ["left", "right", "up", "down"];
  const keys = [];
  for (const name of names.map((each) => each.toLowerCase())) {
    const arrow = arrows.includes(name) ? [`Arrow${name[0].toUpperCase()}${name.slice(1)}`] : [];
    keys.push([...arrow, ...(name.match(/[a-z\d]/g) ?? [])].find((key) => !keys.includes(key)));
  }
  return keys;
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
