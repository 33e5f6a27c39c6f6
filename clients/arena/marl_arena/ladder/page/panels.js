// The contents of the page's cards.

import { badge, html, rounded, sentence, svg, whole } from "./dom.js";

const when = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" }).format;
const signed = new Intl.NumberFormat("en", { maximumFractionDigits: 0, signDisplay: "exceptZero" });
const opener = (label, title, path) =>
  html("button", { "data-title": title, "data-path": path, "aria-label": title }, label);

export function leaderboard({ rankings, format }, own) {
  const measure = format === "coop" ? "mean return" : "Elo rating";
  return [
    html("h2", {}, `Leaderboard: ${measure}, with a 95% interval`),
    !rankings.length && html("p.hint", {}, "No bot is in play yet."),
    rankings.map(({ title, standings }) => [
      title && html("h3", {}, sentence(title)),
      html("ol", {}, standings.map((standing) => place(standing, format, own))),
    ]),
  ];
}

function place(standing, format, own) {
  const { name, rank, mark } = standing;
  const bar = mark && [
    svg("line", { x1: `${mark.start}%`, x2: `${mark.end}%`, y1: 6, y2: 6 }),
    svg("circle", { cx: `${mark.at}%`, cy: 6, r: 4 }),
  ];
  return html(
    "li",
    { "aria-current": name === own && "true" },
    html("span.rank", {}, mark ? rank : "–"),
    html("bdi", {}, name),
    html("b", {}, strength(standing, format)),
    bar && svg("svg", { "aria-hidden": "true" }, bar),
    html("small", {}, record(standing, format)),
  );
}

const figure = (value, format) => (format === "coop" ? rounded : signed.format)(value);

function strength({ mark, rating, mean_return }, format) {
  return mark ? figure(rating ?? mean_return, format) : "not rated yet";
}

function record({ mark, low, high, games, wins, draws, losses, forfeits }, format) {
  const [from, to] = [low, high].map((end) => end !== null && figure(end, format));
  const open = from ? `${from} or more` : to ? `${to} or less` : "no interval yet";
  const results = `${whole(wins)} won, ${whole(draws)} drawn, ${whole(losses)} lost`;
  const parts = [mark && (from && to ? `${from} to ${to}` : open)];
  parts.push(format === "coop" ? `${whole(games)} games` : results);
  parts.push(forfeits && `${whole(forfeits)} forfeited`);
  return parts.filter(Boolean).join(" · ");
}

export function rules(facts) {
  const pair = ([term, text]) => [html("dt", {}, term), html("dd", {}, text)];
  return html("dl", {}, Object.entries(facts).map(pair));
}

export function limits({ limits: { bytes, files, uploads }, uploads_left }) {
  if (!uploads) return "The host has closed this ladder to uploads.";
  return (
    `One file, or a zip of a folder: up to ${bytes >> 20} MiB and ${whole(files)} files. ` +
    `You have ${uploads_left} left of ${uploads} uploads in 24 hours. ` +
    "A bot that passes its trial game replaces your last, and starts a new rating."
  );
}

export function submissions(own, { rankings, format }) {
  const mine = rankings.flatMap(({ standings }) => standings.filter((s) => s.name === own.name));
  const current = own.submissions.findLast(({ accepted }) => accepted);
  const ratings = mine.map((standing) => {
    const rank = standing.mark && `Rank ${standing.rank}${standing.role ? ` as ${standing.role}` : ""}: `;
    const rest = html("small", {}, ` (${record(standing, format)})`);
    return html("p", {}, rank, html("b", {}, strength(standing, format)), rest);
  });
  const latest = own.submissions.at(-1);
  const state = (s) => {
    if (s === current) return own.playing ? "accepted" : "removed";
    return s.accepted === null ? "on trial" : s.accepted ? "replaced" : "refused";
  };
  const all = own.submissions.map((s) =>
    submission(s, state(s), s === current && ratings, s === latest),
  );
  return all.length > 0 && [html("h2", {}, "Your submissions"), html("ol", {}, all.reverse())];
}

function submission({ number, file, time, sha256, accepted, reason }, state, ratings, isLatest) {
  const log = (label, kind) =>
    opener(label, `${label} of #${number}`, `log?submission=${number}&of=${kind}`);
  return html(
    "li",
    {},
    html("div.line", {}, badge(state), html("b", {}, `#${number} `, html("bdi", {}, file))),
    ratings,
    accepted === false && html("pre", {}, isLatest ? reason : reason.split("\n")[0]),
    html(
      "div.line",
      {},
      html("small", {}, `${when(time * 1000)} · ${sha256.slice(0, 12)}`),
      accepted !== null && log("Trial log", "trial"),
      accepted && log("Log", "games"),
    ),
  );
}

export function games({ games, more_games }, page) {
  const turn = (label, to) => html("button", { "data-page": String(to) }, label);
  return (
    games.length > 0 && [
      html("h2", {}, "Your games"),
      html("ol", {}, games.map(game)),
      html("div.line", {}, page > 0 && turn("Newer", page - 1), more_games && turn("Older", page + 1)),
    ]
  );
}

function game({ id, submission, result, players, forfeits, played }) {
  const others = [...new Set(players.filter(({ own }) => !own).map(({ name }) => name))];
  const part = ({ name, own, seats, total }) => [
    html("bdi", {}, own ? `you (#${submission})` : name),
    ` as ${seats}${total === null ? "" : `, return ${rounded(total)}`}`,
  ];
  const forfeit = ({ name, own, fault, detail }) =>
    own
      ? html("pre", {}, `Forfeit, ${fault}: ${detail}`)
      : html("small", {}, html("bdi", {}, name), ` forfeited: ${fault}`);
  return html(
    "li",
    {},
    html(
      "div.line",
      {},
      badge(result),
      html("p", {}, `Game ${id} with `, html("bdi", {}, others.join(", ") || "itself")),
      played && opener("Replay", `Replay of game ${id}`, `replay?game=${id}`),
    ),
    html("small", {}, players.map((player, place) => [place > 0 && " · ", part(player)])),
    forfeits.map(forfeit),
  );
}
