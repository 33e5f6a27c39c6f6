// A player's view: the game, its clock, and the sending of moves.

import { html, sentence, show } from "./dom.js";
import { drawGame, listen } from "./game.js";
import { about, duration, headline, news, results, tally } from "./results.js";
import { Refusal, ask, follow, showLink } from "./server.js";

const TICK_MS = 200;
const SEND_MS = 5000;
const URGENT_SECONDS = 10;

const root = document.getElementById("seat");
const playing = new AbortController();
let view = {};
let deadline = NaN; // Of the open move, on this page's clock.
let sent; // The last answer: {scene, action}, and its `failure` if it did not arrive.
let broken; // Why there is no connection.
let place = 0; // Of the game's button that last had the focus.
let unfocused = false; // Whether what had the focus has left the page.

export function openSeat() {
  root.hidden = false;
  listen(root, answer, draw);
  root.addEventListener("click", ({ target, detail }) => {
    if (target.closest(".next") && detail < 2) answer(null);
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.repeat || !awaitsNext()) return;
    event.preventDefault();
    answer(null);
  });
  root.addEventListener("focusin", ({ target }) => {
    if (target.matches(".game button")) place = buttons().indexOf(target);
  });
  setInterval(drawClock, TICK_MS);
  draw();
  follow("seat", { signal: playing.signal, onItem: receive, onBreak: lose });
}

function receive(next) {
  const seconds = next.seconds_left ?? NaN;
  if (next !== view) deadline = performance.now() + 1000 * seconds; // It comes again after a silence.
  [view, broken] = [next, undefined];
  if (view.ending) playing.abort();
  showLink(view.ending ? "ended" : "live", !view.ending);
  draw();
}

function lose(reason) {
  broken = reason;
  showLink(reason);
  draw();
}

const isAnswered = () => sent && sent.scene === view.scene?.number && !sent.failure;
const awaitsNext = () => isOpen() && view.scene.kind !== "move";

/** Whether the scene waits for an answer, and one can be sent. */
function isOpen() {
  const { scene, ending } = view;
  if (!scene || ending || broken || isAnswered()) return false;
  return scene.kind !== "move" || scene.played === null;
}

async function answer(action) {
  if (!isOpen()) return;
  const own = (sent = { scene: view.scene.number, action });
  const signal = AbortSignal.timeout(SEND_MS);
  draw();
  try {
    await ask("answer", { method: "POST", body: JSON.stringify(own), signal });
  } catch (error) {
    own.failure = error instanceof Refusal ? error.message : "the server could not be reached";
    draw();
  }
}

function draw() {
  let { scene } = view;
  if (scene?.kind === "move" && isAnswered()) scene = { ...scene, played: sent.action };
  const shown = { ...view, scene };
  // A game that was given up is drawn as it last stood.
  const position = scene?.kind === "void" ? { ...scene, kind: "move" } : scene;
  const drawn = scene?.observation ? drawGame(view, position, isOpen() && !awaitsNext()) : {};
  const title = headline(shown, drawn);
  document.title = `${title} · marl-arena`;
  const typed = drawn.typed && [" ", html("kbd", {}, drawn.typed)];
  const focused = root.contains(document.activeElement) && document.activeElement;
  show(
    root,
    html(
      "div.title",
      {},
      html("h1", { "aria-live": "polite" }, title),
      html("small.about", {}, about(shown, drawn)),
      html("small.tally", {}, tally(view)),
      html("span.clock", { role: "timer" }),
      awaitsNext() && html("button.next", {}, "Next ", html("kbd", {}, "Enter")),
    ),
    html("p.news", { "aria-live": "polite" }, news(shown, drawn), typed),
    html("p.problem", { role: "alert" }, problem(drawn)),
    html("div.results", {}, results(view).map((line) => html("p", {}, line))),
    html("div.card", { hidden: !drawn.board, "data-scene": isOpen() && scene.number }, drawn.board),
    html("p.hint", {}, awaitsNext() ? patience() : drawn.hint),
  );
  drawClock();
  keepFocus(focused);
}

function drawClock() {
  const clock = root.querySelector(".clock");
  const runs = !Number.isNaN(deadline) && !view.ending && !isAnswered();
  const left = Math.max(0, Math.ceil((deadline - performance.now()) / 1000));
  show(clock, runs && `${Math.floor(left / 60)}:${String(left % 60).padStart(2, "0")}`);
  clock.classList.toggle("urgent", runs && left <= URGENT_SECONDS);
}

const buttons = () => [...root.querySelectorAll(".game button")];

/** If what had the focus has gone, the focus returns to the game, once there is one. */
function keepFocus(focused) {
  unfocused ||= focused && !focused.isConnected;
  const button = unfocused && (buttons()[place] ?? buttons()[0]);
  if (!button) return;
  button.focus({ preventScroll: true });
  unfocused = false;
}

function problem({ refused }) {
  if (broken && view.scene) return `Nothing can be sent: ${broken}. Trying again.`;
  if (refused) return `“${refused}” is not a legal move.`;
  if (!(isOpen() && sent?.failure && sent.scene === view.scene.number)) return "";
  return sentence(`${awaitsNext() ? "that" : "your move"} was not sent: ${sent.failure}. Try again.`);
}

function patience() {
  const isMore = view.patience && view.played !== view.total;
  return isMore && `Your clock is stopped. The next game waits up to ${duration(view.patience)}.`;
}
