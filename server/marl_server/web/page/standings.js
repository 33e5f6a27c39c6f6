// A tournament's standings. Entrants share a table only if results connect them.

import { badge, html, rounded, table, whole } from "./dom.js";

export function standings(tournament) {
  const { standings: rows, counted, done } = tournament;
  const groups = [...Map.groupBy(rows, ({ role, group }) => JSON.stringify([role, group])).values()];
  const heading = counted < done ? `Standings after ${whole(counted)} games` : "Standings";
  return html(
    "section.card.standings",
    {},
    html("h2", {}, heading),
    groups.map((members) => [caption(members[0]), table(columns(tournament), members)]),
  );
}

function caption({ role, group }) {
  const apart = group === null ? "Not compared with anyone" : "Not compared with those above";
  const words = [role && `As ${role}`, group !== 0 && apart].filter(Boolean).join(" · ");
  return words && html("h3", {}, words);
}

function columns({ format, intervals, away, state }) {
  const isCoop = format === "coop";
  const number = isCoop ? rounded : (elo) => whole(Math.round(elo) || 0);
  const estimate = (row) =>
    row.rank === null
      ? "–"
      : [
          number(isCoop ? row.mean_return : row.rating),
          intervals && html("small", {}, interval(row, number)),
        ];
  const record = ({ games, wins, draws, losses, forfeits }) => [
    isCoop ? whole(games) : [wins, draws, losses].map(whole).join("–"),
    forfeits > 0 && html("small.forfeits", {}, `${whole(forfeits)} forfeited`),
  ];
  const isAway = ({ name }) => state === "playing" && away.includes(name);
  return [
    ["#", (row) => row.rank ?? "–"],
    ["Entrant", (row) => [row.name, " ", isAway(row) && badge("away")]],
    [`${isCoop ? "Return" : "Elo"}${intervals ? " (95%)" : ""}`, estimate, true],
    [isCoop ? "Games" : "Won–drawn–lost", record, true],
  ];
}

/** A perfect score has no upper bound, and one without a point no lower. */
function interval({ low, high }, number) {
  if (low === null) return high === null ? "unbounded" : `at most ${number(high)}`;
  return high === null ? `at least ${number(low)}` : `${number(low)} to ${number(high)}`;
}
