// The operator's view: all that the server holds, and one match or tournament in full.

import { chart } from "./chart.js";
import { html, rounded, sentence, short, show, table, whole } from "./dom.js";
import { follow, showLink } from "./server.js";

const root = document.getElementById("overview");
const [nav, main, aside] = root.children;
let chosen = sessionStorage.getItem("chosen") ?? "";
let subject; // The last report of the chosen one, which stays on show after it is deleted.
let frame = {};
let looking = new AbortController();

export function openOverview() {
  root.hidden = false;
  nav.addEventListener("click", ({ target }) => {
    const button = target.closest("button");
    if (button) choose(button.value);
  });
  document.addEventListener("visibilitychange", look);
  look();
}

function choose(id) {
  [chosen, subject, frame] = [id, undefined, {}];
  sessionStorage.setItem("chosen", id);
  look();
}

/** A hidden page asks for nothing, and so costs the server nothing. */
function look() {
  looking.abort();
  if (document.hidden) return;
  const { signal } = (looking = new AbortController());
  const query = new URLSearchParams({ of: chosen });
  follow(`reports?${query}`, { signal, onItem: receive, onBreak: showLink });
  if (chosen) follow(`frames?${query}`, { signal, onItem: receiveFrame });
}

function receive(report) {
  showLink("live", true);
  const { subjects } = report;
  const next = subjects.findLast(({ state }) => state === "playing") ?? subjects.at(-1);
  if (!report.chosen && !subject && next) return choose(next.id);
  subject = report.chosen ?? (subject && { ...subject, state: "ended" });
  document.title = subject ? `${subject.env} · marl-arena` : "marl-arena";
  show(nav, html("h2", {}, "Matches and tournaments"), subjects.map(entry));
  show(aside, report.tables.length > 0 && [html("h2", {}, "Tables"), report.tables.map(fill)]);
  show(main, subject ? inFull() : html("p.card.empty", {}, "Nothing is playing on this server"));
}

function receiveFrame(next) {
  if (next.picture || next.problem) frame = next;
  const screen = main.querySelector(".screen");
  if (screen) show(screen, picture());
}

function entry({ id, name, env, state, done, total }) {
  return html(
    "button.entry",
    { value: id, "aria-current": id === chosen && "true" },
    html("span.row", {}, html("b", {}, name), badge(state)),
    html("small", {}, env),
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
  const { name, env, kind, state, ending, seats, charts = [], steps } = subject;
  const [returns, ...metrics] = charts.map((each) => chart(each, steps));
  const about = [...new Set([kind, name, subject.format ?? copies()])].join(" · ");
  return [
    html("div.title", {}, html("h1", {}, env), badge(state), html("small", {}, about)),
    ["failed", "stopped"].includes(state) && html("pre.card", {}, ending),
    html("dl.figures", {}, figures().map(figure)),
    html(
      "div.stage",
      {},
      html("div.stack", {}, seats ? [returns, holders()] : standings()),
      html("figure.card.screen", {}, picture()),
    ),
    html("div.charts", {}, metrics),
  ];
}

const copies = () => `${whole(subject.copies)} ${subject.copies === 1 ? "copy" : "copies"}`;
const badge = (state) => html("span.badge", { "data-state": state }, state);

function figures() {
  const { done, total, unit, steps, episodes, voided, seconds, standings } = subject;
  const budget = (name) => (name === unit && total ? `of ${short(total)}` : "");
  const faults = voided ? [["voided", whole(voided)]] : [];
  if (standings) {
    const entrants = new Set(standings.map(({ name }) => name)).size;
    return [["games", whole(done), budget("games")], ["entrants", whole(entrants)], ...faults];
  }
  const clock = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map(Math.floor);
  return [
    ["steps", whole(steps), budget("steps")],
    ["episodes", whole(episodes), budget("episodes")],
    ["steps a second", whole(seconds && steps / seconds)],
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
    ["", (seat) => ["playing", "waiting"].includes(subject.state) && badge(seat.state), true],
  ];
  return html("section.card.seats", {}, table(columns, subject.seats));
}

function standings() {
  const { format, standings: rows, away, playing, state } = subject;
  const number = (value) => (value === null ? "–" : (format === "coop" ? rounded : whole)(value));
  const isAway = (row) => state === "playing" && away.includes(row.name);
  const columns = [
    ["Entrant", (row) => [row.name, " ", isAway(row) && badge("away")]],
    format === "roles" && ["Role", (row) => row.role],
    format === "coop"
      ? ["Return", (row) => number(row.mean_return), true]
      : ["Elo", (row) => number(row.rating), true],
    state !== "playing" && ["95%", (row) => `${number(row.low)} to ${number(row.high)}`, true],
    format === "coop"
      ? ["Games", (row) => whole(row.games), true]
      : ["Won–drawn–lost", (row) => [row.wins, row.draws, row.losses].map(whole).join("–"), true],
    rows.some((row) => row.forfeits) && ["Forfeits", (row) => whole(row.forfeits), true],
  ].filter(Boolean);
  return [
    html("section.card.standings", {}, html("h2", {}, "Standings"), table(columns, rows)),
    playing.length > 0 &&
      html(
        "section.card",
        {},
        html("h2", {}, "Playing now"),
        playing.map((seats) => html("p", {}, seated(seats))),
      ),
  ];
}

function seated(entrants) {
  return Object.entries(entrants)
    .map(([seat, name]) => `${name} as ${seat}`)
    .join(", ");
}

function picture() {
  const { picture: src, problem, episode, step, still, entrants = {} } = frame;
  const goesOn = ["playing", "waiting"].includes(subject.state);
  const absence = problem ?? (goesOn ? "waiting for an episode to begin" : "nothing is playing");
  const when = still ? "as it began; the next will play" : `step ${whole(step)}`;
  const where = src && `episode ${whole(episode)}, ${when}`;
  return [
    html("figcaption", {}, html("h2", {}, "One copy"), html("small", {}, where)),
    src ? html("img", { src, alt: "The env's picture" }) : html("p.empty", {}, sentence(absence)),
    seated(entrants) && html("small", {}, seated(entrants)),
  ];
}
