// Leduc and Texas hold'em. Amounts are in the unit of the env's rewards, as the standings are.

import { counted, html, range } from "../dom.js";
import { hasShape } from "./planes.js";

const [CALL, RAISE, FOLD, CHECK] = range(4);
const DID = ["called", "raised", "folded", "checked"];
const RANKS = "A 2 3 4 5 6 7 8 9 10 J Q K".split(" ");
const DECK = [..."♠♥♦♣"].flatMap((suit) => RANKS.map((rank) => rank + suit));

const bigBlinds = (n) => counted(n, "big blind");
const chips = (n) => counted(n, "chip");
const shown = (cards, cells, first = 0) => cards.filter((_, n) => cells[first + n] === "1");
const buttons = (keys, ...names) => names.map((name, action) => ({ name, action, key: keys[action] }));
const LIMIT = buttons("crfk", "Call", "Raise", "Fold", "Check");
const NO_LIMIT = buttons("fchpa", "Fold", "Check or call", "Raise half pot", "Raise pot", "All in");

/** The seat's first observation of the hand. */
const opening = (turn) => (turn.earlier[0] ?? turn).observation[0].cells;

export function leduc(turn) {
  if (!hasShape(turn, 36)) return;
  const [hand, common] = [0, 3].map((first) => shown([..."JQK"], turn.cells, first));
  const isSmallBlind = opening(turn)[6 + 1] === "1"; // Upstream's chip is half a big blind.
  return table(hand, common, 2, headsUp(turn, isSmallBlind, [1, 2]));
}

export function holdem(turn) {
  if (!hasShape(turn, 72)) return;
  // Only the small blind can call before anyone has raised.
  const isSmallBlind = opening(turn)[52] === "1" && (turn.earlier[0] ?? turn).legal.includes(CALL);
  const isHeadsUp = (turn.kwargs.num_players ?? 2) === 2;
  const betting = isHeadsUp ? headsUp(turn, isSmallBlind, [1, 1, 2, 2]) : unseen(turn, FOLD);
  return table(...holdemCards(turn), 7, betting);
}

export function noLimit(turn) {
  if (!hasShape(turn, 54)) return;
  const [mine, most] = turn.cells.slice(52).map(Number);
  const stakes = `You have put in ${chips(mine)}, and the highest stake is ${chips(most)}.`;
  const drawing = table(...holdemCards(turn), 7, { ...unseen(turn, 0), stakes });
  return { ...drawing, buttons: NO_LIMIT, amount: chips };
}

/** An observation has the seat's cards and the common ones together, and the first only its own. */
function holdemCards(turn) {
  const rows = [...turn.earlier, turn].map(({ observation }) => shown(DECK, observation[0].cells));
  return [rows[0], [...new Set(rows.flat())].slice(rows[0].length)];
}

/** The betting where an observation does not tell who did what. */
function unseen({ earlier }, fold) {
  return { outcome: earlier.at(-1)?.action === fold ? "You folded." : undefined };
}

/**
 * The betting of two players with fixed limits, who always take turns. The seat knows its own
 * actions, and what it may do next tells the other's. `raises` is their size in each round.
 */
function headsUp(turn, isSmallBlind, raises) {
  if (turn.opened) return unseen(turn, FOLD);
  const stake = isSmallBlind ? { You: 0.5, They: 1 } : { You: 1, They: 0.5 };
  let [round, agreed, last] = [0, 0];
  function bet(player, action) {
    if (action !== FOLD) {
      stake[player] = Math.max(stake.You, stake.They) + (action === RAISE ? raises[round] : 0);
      agreed = action === RAISE ? 1 : agreed + 1;
      if (agreed === 2) [round, agreed] = [round + 1, 0];
    }
    last = `${player} ${DID[action]}.`;
  }
  const stay = () => (stake.They < stake.You ? CALL : CHECK);
  const rows = turn.over ? turn.earlier : [...turn.earlier, { ...turn, action: turn.played }];
  rows.forEach(({ legal, action }, n) => {
    if (n > 0 || !isSmallBlind) bet("They", legal.includes(CALL) ? RAISE : stay());
    if (action != null) bet("You", action);
  });

  function ending() {
    if (rows.at(-1)?.action === FOLD) return last;
    if (round < raises.length) {
      const mayHaveFolded = turn.earned === stake.They;
      if (round < raises.length - 1 || agreed === 0) return "They folded.";
      if (mayHaveFolded && stay() === CALL) return "They folded.";
      if (mayHaveFolded) return "They folded, or checked and had the worse hand.";
      bet("They", stay());
    }
    const better = turn.earned > 0 ? "yours was the better hand" : "theirs was the better hand";
    return `${last} At the showdown, ${turn.earned ? better : "the hands were equal"}.`;
  }
  const outcome = turn.over ? ending() : undefined;
  const stakes = `You have put in ${bigBlinds(stake.You)}, and they ${bigBlinds(stake.They)}.`;
  return { stakes, outcome, last: turn.over ? undefined : last };
}

/** `cards` is how many a seat has seen by the showdown. */
function table(hand, common, cards, { stakes, last, outcome }) {
  const dealt = range(cards - hand.length).map((n) => common[n]);
  const own = hand.length > 2 ? "Your hand, and the cards that the opening turned up" : "Your hand";
  const card = (name) => html(name ? (/[♥♦]/.test(name) ? "b.red" : "b") : "i", {}, name);
  const row = (name, names) =>
    html("section", { "aria-label": name }, html("h2", {}, name), names.map(card));
  return {
    layout: "poker",
    figure: [
      html("div.felt", {}, row("On the table", dealt), row(own, hand)),
      stakes && html("p.stakes", {}, stakes),
    ],
    buttons: LIMIT,
    last,
    outcome,
    amount: bigBlinds,
    hint: "Click a move, or press its letter.",
  };
}
