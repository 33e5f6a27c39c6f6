// The operator's view: all that the server holds, and one match or tournament in full.

import { chart } from "./chart.js";
import { badge, html, sentence, short, show, table, whole } from "./dom.js";
import { follow, showLink } from "./server.js";
import { standings } from "./standings.js";

const root = document.getElementById("overview");
const [nav, main, aside] = root.children;
const known = new Map(); // The last news of each that has been chosen, which outlasts the server.
let chosen = sessionStorage.getItem("chosen") ?? "";
let report = { subjects: [], tables: [] };
let heardAt; // When that came.
let trouble = ""; // Why no more come, if none do.
let subject; // The chosen one.
let frame = {};
let reports = new AbortController();
let frames; // Its controller, while there is such a stream.

export function openOverview() {
  root.hidden = false;
  nav.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button && button.value !== subject?.id) choose(button.value);
  });
  document.addEventListener("visibilitychange", followFrames);
  choose(chosen);
}

function choose(id) {
  const summary = report.subjects.find((each) => each.id === id);
  [chosen, subject, frame] = [id, summary && { ...known.get(id), ...summary }, {}];
  sessionStorage.setItem("chosen", id);
  reports.abort();
  frames?.abort();
  [reports, frames] = [new AbortController(), undefined];
  follow(`reports?${query()}`, { signal: reports.signal, onItem: receive, onBreak: lose });
  if (subject) draw();
}

const query = () => new URLSearchParams({ of: chosen });
const goesOn = ({ state }) => ["playing", "waiting"].includes(state);

/** Pictures are dear, so a hidden page asks for none. */
function followFrames() {
  if (document.hidden || !subject || !goesOn(subject)) {
    frames?.abort();
    frames = undefined;
  } else if (!frames) {
    frames = new AbortController();
    follow(`frames?${query()}`, { signal: frames.signal, onItem: receiveFrame });
  }
}

function receive(next) {
  [report, heardAt, trouble] = [next, new Date(), ""];
  showLink("live", true);
  const { subjects, details } = report;
  const summary = subjects.find(({ id }) => id === chosen);
  if (summary) known.set(chosen, (subject = { ...summary, ...details, heardAt }));
  else if (!subject && subjects.length) return choose(likeliest(subjects).id);
  draw();
}

/** A run comes before the match in which it is being evaluated. */
function likeliest(subjects) {
  return (
    subjects.findLast((each) => each.running && (goesOn(each) || each.state === "finished")) ??
    subjects.findLast(goesOn) ??
    subjects.at(-1)
  );
}

function lose(reason) {
  trouble = report.last && reason === "the server is gone" ? "the server has stopped" : reason;
  showLink(trouble);
  draw();
}

/** Without news, what was playing may have ended. */
const stateOf = (each) => (goesOn(each) && whyNoNews(each) ? "unknown" : each.state);

const isLive = () => goesOn(subject) && !whyNoNews(subject);

function whyNoNews({ id }) {
  const isListed = report.subjects.some((each) => each.id === id);
  return trouble || (isListed ? "" : "the server no longer has it");
}

function draw() {
  const { subjects, tables } = report;
  const about = subject ? [stateOf(subject), subject.title] : [];
  document.title = [...about, "marl-arena"].join(" · ");
  show(nav, html("h2", {}, "Matches and tournaments"), subjects.map(entry));
  show(aside, tables.length > 0 && [html("h2", {}, "Tables"), tables.map(fill)]);
  const absence = sentence(trouble || "nothing is playing on this server");
  show(main, subject ? inFull() : html("p.card.empty", {}, absence));
  followFrames();
}

function receiveFrame(next) {
  if (next.picture || next.problem) frame = next;
  const screen = main.querySelector(".screen");
  if (screen) show(screen, picture());
}

function entry(each) {
  const { id, title, env, entrants, done, total } = each;
  return html(
    "button.entry",
    { value: id, "aria-current": id === chosen && "true" },
    html("span.row", {}, html("b", {}, title), badge(stateOf(each))),
    html("small", {}, env),
    entrants && html("small", {}, entrants),
    total > 0 && html("progress", { value: done, max: total }),
  );
}

function fill({ name, rows, capacity }) {
  return html(
    "div.entry",
    {},
    html("b", {}, name),
    html("small", {}, `${whole(rows)} of ${whole(capacity)} rows`),
    html("progress", { value: rows, max: capacity }),
  );
}

function inFull() {
  const { name, env, kind, format, seats, charts = [], steps, resumed } = subject;
  const [returns, ...metrics] = charts.map((each) => chart(each, steps));
  const since = resumed > 0 && `resumed at step ${whole(resumed)}`;
  const about = new Set([kind, name, seats ? copies() : format, since]);
  const title = [html("h1", {}, env || name), badge(stateOf(subject))];
  return [
    html("div.title", {}, title, html("small", {}, [...about].filter(Boolean).join(" · "))),
    outcome(),
    (seats || format) && [
      html("dl.figures", {}, figures().map(figure)),
      html(
        "div.stage",
        {},
        html("div.stack", {}, seats ? [returns, holders()] : [standings(subject), playingNow()]),
        (isLive() || frame.picture) && html("figure.card.screen", {}, picture()),
      ),
      html("div.charts", {}, metrics),
    ],
  ];
}

function outcome() {
  const { ending, running, folder } = subject;
  const state = stateOf(subject);
  if (isLive()) return null;
  const [why, when] = [whyNoNews(subject), (subject.heardAt ?? heardAt).toLocaleTimeString("en-GB")];
  const unknown = `${why}. This is how things stood at ${when}.`;
  const words = state === "failed" ? ending : sentence(state === "unknown" ? unknown : ending);
  const awaited = why ? "Its command's result did not arrive" : "Its command has no result yet";
  return html(
    "section.card.outcome",
    { "data-state": state },
    html(state === "failed" ? "pre" : "p", {}, words),
    running && state !== "unknown" && html("small", {}, awaited),
    folder && html("small", {}, "Its folder is ", html("code", {}, folder)),
  );
}

const copies = () => `${whole(subject.copies)} ${subject.copies === 1 ? "copy" : "copies"}`;

function figures() {
  const { done, total, unit, steps, episodes, voided, seconds, speed, standings: rows } = subject;
  const budget = (name) => (name === unit && total ? `of ${short(total)}` : "");
  const faults = voided ? [["voided", whole(voided)]] : [];
  if (rows) {
    const entrants = new Set(rows.map(({ name }) => name)).size;
    return [["games", whole(done), budget("games")], ["entrants", whole(entrants)], ...faults];
  }
  const clock = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  return [
    ["steps", whole(steps), budget("steps")],
    ["episodes", whole(episodes), budget("episodes")],
    ["steps a second", speed === null ? "–" : whole(speed)],
    ["time", clock.map((part, n) => String(part).padStart(n ? 2 : 1, "0")).join(":")],
    ...faults,
  ];
}

function figure([name, value, note]) {
  return html("div.card", {}, html("dt", {}, name), html("dd", {}, value, html("small", {}, note)));
}

function holders() {
  const columns = [
    ["Seat", (seat) => seat.name],
    ["Agent", (seat) => seat.agent],
    ["Device", (seat) => seat.device],
    ["Updates", (seat) => seat.updates > 0 && whole(seat.updates), true],
    ["", (seat) => isLive() && badge(seat.state), true],
  ];
  return html("section.card.seats", {}, table(columns, subject.seats));
}

function playingNow() {
  const games = isLive() ? subject.playing : [];
  const lines = games.map((seats) => html("p", {}, seated(seats)));
  return lines.length > 0 && html("section.card", {}, html("h2", {}, "Playing now"), lines);
}

function seated(entrants) {
  return Object.entries(entrants)
    .map(([seat, name]) => `${name} as ${seat}`)
    .join(", ");
}

function picture() {
  const { picture: src, problem, episode, step, still, entrants = {} } = frame;
  const absence = problem ?? "waiting for an episode to begin";
  const when = still ? "as it began; the next will play" : `step ${whole(step)}`;
  const where = src && `episode ${whole(episode)}, ${when}`;
  return [
    html("figcaption", {}, html("h2", {}, "One copy"), html("small", {}, where)),
    src ? html("img", { src, alt: "The env's picture" }) : html("p.empty", {}, sentence(absence)),
    seated(entrants) && html("small", {}, seated(entrants)),
  ];
}
