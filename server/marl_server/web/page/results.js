// A player's view in words: who plays, how a game ended, and the tally.
// `drawn` has the game's own words, from game.js.

import { counted, rounded, sentence } from "./dom.js";

const OUTCOMES = { won: "You won", drawn: "A draw", lost: "You lost" };
const FAULTS = {
  late: "ran out of time",
  illegal: "made an illegal move",
  crashed: "crashed",
  absent: "stayed away too long",
  resigned: "resigned",
};
const ORDINALS = { one: "st", two: "nd", few: "rd", other: "th" };

const list = (names) => new Intl.ListFormat("en").format(names);
const joined = (separator, ...parts) => parts.flat().filter(Boolean).join(separator);
const ordinal = (n) => n + ORDINALS[new Intl.PluralRules("en", { type: "ordinal" }).select(n)];
const fault = ({ name, fault }) => `${name ?? "You"} ${FAULTS[fault]}`;
const isVoid = ({ kind, game }) => !(game.counts ?? kind !== "void");

export const duration = (seconds) =>
  seconds % 60 ? counted(Math.floor(seconds), "second") : counted(seconds / 60, "minute");

export function headline(view, drawn) {
  const { scene, game, ending, standings, played, total } = view;
  if (scene && scene.kind !== "move") return verdict(scene, view, drawn);
  if (ending) return sentence(ending);
  if (view.due || scene?.played === null) return "Your move";
  if (!standings) return "Taking your seat";
  if (played === total) return "Your games are over";
  const others = [...(game?.rivals ?? []), ...(game?.allies ?? [])];
  return `Waiting for ${others.length === 1 ? others[0] : "the others"}`;
}

function verdict(scene, view, { amount }) {
  const { game, earned } = scene;
  if (isVoid(scene)) return "This game does not count";
  if (game.forfeited) {
    if (game.forfeits.some(({ name }) => name === null)) return "You lost by forfeit";
    return game.outcome === "won" ? "You won by forfeit" : "Your partner forfeited";
  }
  // A match has no referee, so there the sign of the return decides.
  const bySign = view.has_winners && view.played === undefined;
  const outcome = bySign ? ["lost", "drawn", "won"][Math.sign(earned) + 1] : game.outcome;
  if (!outcome) return `Your return: ${rounded(earned)}`;
  const agrees = outcome === (earned > 0 ? "won" : "lost") && earned !== 0;
  return joined(" ", OUTCOMES[outcome], amount && agrees && amount(Math.abs(earned)));
}

export function about({ scene, game, total, env }, { colour }) {
  if (!game) return env;
  return joined(
    " · ",
    joined(" of ", `Game ${game.number}`, total),
    scene && `you are ${colour ?? scene.seat}`,
    game.every_seat && "you play every seat",
    game.allies.length > 0 && `with ${list(game.allies)}`,
    game.rivals.length > 0 && `against ${list(game.rivals)}`,
  );
}

export function tally({ standings = [], has_winners, scene }) {
  const record = ({ role, games, wins, draws, losses, forfeits, mean_return: mean }) =>
    joined(
      " ",
      role && `As ${role}:`,
      has_winners ? `${wins} won, ${draws} drawn, ${losses} lost` : `${games} played`,
      forfeits > 0 && `(${forfeits} forfeited)`,
      !has_winners && mean != null && `· mean return ${rounded(mean)}`,
    );
  const soFar = !has_winners && scene?.kind === "move" && `Return ${rounded(scene.earned)}`;
  return joined(" · ", soFar, standings.filter(({ games }) => games > 0).map(record));
}

/** What has just happened in the game. */
export function news({ scene, has_winners }, { last, outcome, amount }) {
  if (!scene) return "";
  const { kind, game, truncated, earned } = scene;
  if (kind !== "move" && isVoid(scene)) return "It could not be finished.";
  if (game.forfeited) return game.forfeits.map((each) => `${fault(each)}.`).join(" ");
  const standIn = `, and a random stand-in ${kind === "move" ? "plays on" : "finished"} for them.`;
  const isScore = kind === "result" && has_winners && !amount && ![-1, 0, 1].includes(earned);
  return joined(
    " ",
    game.forfeits.map((each) => fault(each) + standIn),
    last,
    outcome,
    truncated && "The game reached its step limit.",
    isScore && `Your return: ${rounded(earned)}.`,
  );
}

/** What the game on the page does not tell: the games that were not seen, and how it all ended. */
export function results(view) {
  const { scene, ending, unseen = [], unplayed = [], standings = [] } = view;
  const told = (each) => joined(". ", verdict(each, view, {}), news({ ...view, scene: each }, {}));
  const rank = ({ role, rank, of, tied }) =>
    `${joined(" ", "You finished", tied && "joint", ordinal(rank), "of", of, role && `as ${role}`)}.`;
  return [
    ...unseen.map((each) => `Game ${each.game.number}: ${told(each)}`),
    ...unplayed.map((each) => `${fault(each)}, and forfeited ${counted(each.games, "game")} unplayed.`),
    ending && scene && `${sentence(ending)}.`,
    ...standings.filter((standing) => standing.rank).map(rank),
  ].filter(Boolean);
}
