// For well-known envs: their actions' names, keys and layout, and their observations in words.

const ARROWS = ["Space", "ArrowLeft", "ArrowRight", "ArrowDown", "ArrowUp"];
const BETS = ["call", "raise", "fold", "check"];

const KNOWN = [
  { env: /^classic\/tictactoe-/, count: 9, layout: "squares" },
  { env: /^classic\/connect_four-/, count: 7, layout: "columns" },
  { env: /^classic\/rps-/, count: 3, names: ["rock", "paper", "scissors"] },
  { env: /^classic\/leduc_holdem-/, count: 4, names: BETS, words: leduc },
  { env: /^classic\/texas_holdem-/, count: 4, names: BETS, words: holdem },
  {
    env: /^classic\/texas_holdem_no_limit-/,
    count: 5,
    names: ["fold", "check or call", "raise half pot", "raise pot", "all in"],
    words: holdem,
  },
  {
    env: /^mpe\/simple(_spread|_tag|_push|_adversary)?-/,
    count: 5,
    names: ["stay", "left", "right", "down", "up"],
    keys: ARROWS,
  },
  { env: /^CartPole-/, count: 2, names: ["left", "right"], keys: ARROWS.slice(1) },
];

export function controls(env, count) {
  const known = KNOWN.find((each) => each.env.test(env) && each.count === count);
  return { layout: "plain", names: [], keys: [], ...known };
}

function leduc(cells) {
  const place = (from, to) => cells.slice(from, to).indexOf("1");
  const card = (from) => ["jack", "queen", "king"][place(from, from + 3)] ?? "nothing";
  const chips = `You have put in ${place(6, 21)}, and the others ${place(21, 36)}.`;
  return `In your hand: ${card(0)}. On the table: ${card(3)}. ${chips}`;
}

function holdem(cells) {
  const ranks = "A 2 3 4 5 6 7 8 9 10 J Q K".split(" ");
  const deck = [..."♠♥♦♣"].flatMap((suit) => ranks.map((rank) => rank + suit));
  return `In your hand or on the table: ${deck.filter((_, n) => cells[n] === "1").join(" ")}`;
}
