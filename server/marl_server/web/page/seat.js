// A player's view: their own seat, and its legal moves as buttons and keys.

import { controls } from "./controls.js";
import { html, rounded, sentence, show } from "./dom.js";
import { observation } from "./observation.js";
import { Refusal, ask, follow, showLink } from "./server.js";

const MOST_BUTTONS = 64; // With more actions than this, only the legal ones are shown.
const SYMBOLS = { ArrowLeft: "←", ArrowRight: "→", ArrowDown: "↓", ArrowUp: "↑", Space: "space" };

const root = document.getElementById("seat");
const playing = new AbortController();
let view = { seats: [] };
let board; // The last scene, whose buttons stay in place while the others move.
let answered; // The number of the last scene that was answered.
let typed = "";
let connected = false;

export function openSeat() {
  root.hidden = false;
  root.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button) answer(button.value ? Number(button.value) : null);
  });
  addEventListener("keydown", press);
  draw();
  follow("seat", { method: "POST", signal: playing.signal, onItem: receive, onBreak: lose });
}

function receive(next) {
  view = { seats: [], ...next, picture: next.picture ?? (next.scene ? null : view.picture) };
  [board, connected] = [next.scene ?? board, true];
  if (view.ending) playing.abort();
  showLink(view.ending ? "ended" : "live", !view.ending);
  draw();
}

function lose(reason) {
  connected = false;
  showLink(reason);
  draw();
}

/** The scene that waits for an answer, if there is one. */
function open() {
  return connected && !view.ending && view.scene?.number !== answered ? view.scene : null;
}

async function answer(action) {
  const scene = open();
  if (!scene || (scene.kind === "move" && !scene.legal.includes(action))) return;
  [answered, typed] = [scene.number, ""];
  draw();
  try {
    await ask("answer", { method: "POST", body: JSON.stringify({ scene: answered, action }) });
  } catch (error) {
    answered = undefined;
    if (error instanceof Refusal) showLink(error.message);
    draw();
  }
}

function press(event) {
  const [scene, { key, code }] = [open(), event];
  if (!scene || event.ctrlKey || event.metaKey || event.altKey) return;
  const [first, beyond] = scene.actions;
  const named = controls(view.env, beyond - first).keys.indexOf(code);
  if (scene.kind !== "move") {
    if (key !== "Enter") return;
    answer(null);
  } else if (named >= 0) answer(first + named);
  else if (hasOneDigit(scene) && /^\d$/.test(key)) answer(Number(key));
  else if (!hasOneDigit(scene) && /^[\d-]$/.test(key)) typed += key;
  else if (typed && key === "Backspace") typed = typed.slice(0, -1);
  else if (typed && key === "Enter") {
    answer(Number(typed));
    typed = "";
  } else return;
  event.preventDefault();
  draw();
}

const hasOneDigit = ({ actions: [first, beyond] }) => first >= 0 && beyond <= 10;
const isWonOrLost = () => /^classic\/(?!hanabi)/.test(view.env);

function draw() {
  const { env, seats, scene, picture, ending, move_seconds: seconds } = view;
  const layout = board && picture ? known().layout : "plain";
  const about = [
    env && `You are ${scene?.seat ?? seats.join(", ")} in ${env}`,
    seconds > 0 && `${seconds} s a move`,
  ];
  document.title = `${headline()} · marl-arena`;
  show(
    root,
    html(
      "div.title",
      {},
      html("h1", { "aria-live": "polite" }, headline()),
      open() && scene.kind !== "move" && html("button.next", {}, "Next ", html("kbd", {}, "Enter")),
      html("small", {}, about.filter(Boolean).join(" · ")),
      html("small", {}, tally() || "\u00a0"), // It keeps its line, so that the board stays still.
    ),
    (picture || board) &&
      html(
        `div.card.game.${layout}`,
        { "data-scene": open()?.number },
        picture ? html("img", { src: picture, alt: "The game" }) : observed(),
        board && html("div.moves", { role: "group", "aria-label": "Moves" }, buttons()),
      ),
    html("p.hint", {}, ending ? `${sentence(ending)}.` : hint()),
  );
}

function headline() {
  const { scene, ending, env } = view;
  if (!scene) return ending ? "No game" : env ? "Waiting for the others" : "Taking your seat";
  if (scene.kind === "move") return "Your move";
  if (scene.kind === "void") return "This game does not count";
  if (!isWonOrLost()) return `Your return: ${rounded(scene.earned)}`;
  const margin = Math.abs(scene.earned) === 1 ? "" : ` ${rounded(Math.abs(scene.earned))}`;
  return scene.earned ? `You ${scene.earned > 0 ? "won" : "lost"}${margin}` : "A draw";
}

function tally() {
  const { ahead = 0, level = 0, behind = 0 } = view.tally ?? {};
  if (!isWonOrLost()) return view.scene?.kind === "move" && `return ${rounded(view.scene.earned)}`;
  return ahead + level + behind > 0 && `${ahead} won, ${level} drawn, ${behind} lost`;
}

function hint() {
  if (open()?.kind !== "move") return "";
  if (hasOneDigit(board)) return "Click a move, or press its key.";
  return ["Click a move, or type its number and Enter. ", typed && html("kbd", {}, typed)];
}

function observed() {
  const leaves = board.kind === "void" ? [] : board.observation;
  const words = leaves.length > 0 && known().words?.(leaves[0].cells);
  return html(
    "section.observation",
    {},
    html("h2", {}, "What your seat observes"),
    words && html("p", {}, words),
    observation(leaves),
    view.hidden && html("small", {}, "There is no picture, since it could reveal what is hidden."),
  );
}

const known = () => controls(view.env, board.actions[1] - board.actions[0]);

function buttons() {
  const [[first, beyond], { names, keys }] = [board.actions, known()];
  const all = () => Array.from({ length: beyond - first }, (_, n) => first + n);
  const legal = new Set(open()?.legal);
  return (beyond - first > MOST_BUTTONS ? board.legal : all()).map((action) =>
    html(
      "button",
      { value: action, disabled: !legal.has(action) },
      names[action - first],
      html("kbd", {}, SYMBOLS[keys[action - first]] ?? action),
    ),
  );
}
