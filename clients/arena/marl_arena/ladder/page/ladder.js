// The public leaderboard and, with a participant's link, their own submissions and games.

import { html, sentence, show, whole } from "./dom.js";
import { games, leaderboard, limits, rules, submissions } from "./panels.js";
import { Refusal, ask, forgetSecret, keepSecret, showLink } from "./server.js";

const POLL_MS = 3000;
const TRIAL_POLL_MS = 500;
const GONE = "the ladder does not answer";

const element = (id) => document.getElementById(id);
const json = async (path) => (await ask(path)).json();
const cause = (error) => sentence(error instanceof Refusal ? error.message : GONE);
const dialog = document.querySelector("dialog");

let me = null;
let page = 0; // Of games.
let timer, latest, viewed;

async function refresh() {
  clearTimeout(timer);
  const turn = (latest = {});
  try {
    const [board, own] = await Promise.all([json("leaderboard"), json(`own?page=${page}`)]);
    if (turn !== latest) return;
    draw(board, (me = own));
    showLink(`${whole(board.games)} games played`, true);
  } catch (error) {
    if (turn !== latest) return;
    showLink(error instanceof Refusal ? error.message : GONE);
    if (error instanceof Refusal && !me && forgetSecret()) {
      element("title").after(html("p.card", { role: "alert" }, cause(error)));
      return refresh();
    }
  }
  const waits = me?.submissions.some(({ accepted }) => accepted === null);
  if (!document.hidden) timer = setTimeout(refresh, waits ? TRIAL_POLL_MS : POLL_MS);
}

function draw(board, own) {
  const note = own ? `${board.env}. Only your link shows this page: keep it to yourself.` : "";
  show(element("title"), html("h1", {}, own?.name ?? board.env), html("small", {}, note));
  show(element("leaderboard"), leaderboard(board, own?.name));
  show(element("rules"), rules(board.rules));
  element("own").hidden = !own;
  if (!own) return;
  show(element("limits"), limits(own));
  show(element("submissions"), submissions(own, board));
  show(element("games"), games(own, page));
}

async function upload(event) {
  event.preventDefault();
  const [file] = element("file").files;
  element("send").disabled = true;
  show(element("refusal"));
  try {
    // Asking first spares the wait for a file that would be refused.
    const path = `submissions?file=${encodeURIComponent(file.name)}&bytes=${file.size}`;
    await ask(path);
    const body = await file.arrayBuffer().catch(() => {
      throw new Refusal(`${file.name} has changed, or is a folder. Choose the file again.`);
    });
    const { unchanged } = await (await ask(path, { method: "POST", body })).json();
    if (unchanged) show(element("refusal"), "These files are in play already, so nothing changes.");
    event.target.reset();
  } catch (error) {
    const why = error instanceof Refusal ? `Refused: ${error.message}` : cause(error);
    show(element("refusal"), why);
  }
  element("send").disabled = false;
  refresh();
}

/** Shows a log or a replay. They need the secret, which a plain link or picture cannot send. */
async function view(title, path) {
  viewed = path;
  show(dialog.querySelector("h2"), title);
  element("viewed").replaceChildren(html("p.empty", {}, "Loading…"));
  dialog.showModal();
  let content;
  try {
    const body = await (await ask(path)).blob();
    content = body.type.startsWith("image/")
      ? html("img", { src: await dataUrl(body), alt: title })
      : html("pre", {}, (await body.text()) || "It has printed nothing.");
  } catch (error) {
    content = html("p.empty", {}, cause(error));
  }
  if (viewed !== path) return;
  element("viewed").replaceChildren(content);
  element("viewed").scrollTop = element("viewed").scrollHeight;
}

function dataUrl(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  return new Promise((resolve) => (reader.onload = () => resolve(reader.result)));
}

element("upload").addEventListener("submit", upload);
element("own").addEventListener("click", ({ target: { dataset } }) => {
  if (dataset.path) view(dataset.title, dataset.path);
  if (dataset.page) {
    page = Number(dataset.page);
    refresh();
  }
});
dialog.querySelector("button").addEventListener("click", () => dialog.close());
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("hashchange", () => location.reload());

// The secret leaves the address bar, so that what is copied from there is the public page.
if (location.hash.length > 1) {
  keepSecret(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
}
refresh();
