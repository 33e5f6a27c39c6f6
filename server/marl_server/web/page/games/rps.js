// Rock paper scissors. The observation is the opponent's last throw.

import { html } from "../dom.js";

const THROWS = ["rock", "paper", "scissors", "Spock", "lizard"];

export function rps({ cells, actions: [, count], earlier }) {
  if (count > THROWS.length) return;
  const [mine, theirs] = [earlier.at(-1)?.action, Number(cells[0])];
  const begun = mine !== undefined && theirs < count;
  // Of two throws an odd number apart the later wins, and otherwise the earlier.
  const wins = mine > theirs === ((mine + theirs) % 2 === 1);
  const winner = wins ? "You" : "They";
  const verdict = mine === theirs ? "That round was a tie." : `${winner} won that round.`;
  return {
    layout: "plain",
    figure: html("p", {}, begun ? verdict : "You both throw at once."),
    buttons: THROWS.slice(0, count).map((name, action) => ({ name, action, key: name[0] })),
    last: begun ? `You threw ${THROWS[mine]}, and they ${THROWS[theirs]}.` : undefined,
    hint: "Click a throw, or press its letter.",
  };
}
