// The particle envs (MPE). An observation has the places of other things relative to the seat's.

import { html, range, svg } from "../dom.js";

const MOVES = { stay: " ", left: "ArrowLeft", right: "ArrowRight", down: "ArrowDown", up: "ArrowUp" };
const COLOURS = ["red", "green", "blue"];
const WORDS = [..."ABCDEFGHIJ"];
const ZOOM_STEP = 0.4; // So that the picture seldom changes its scale.

const many = (count, kind, radius) => Array(count).fill({ kind, radius });
const MARKED = COLOURS.map((colour) => ({ kind: `${colour} landmark`, radius: 0.05 }));
const greatest = (values) => values.indexOf(Math.max(...values));
const heard = (values) => (values.includes(1) ? `They said ${WORDS[greatest(values)]}.` : undefined);

/** Each reads an observation in upstream's order, and returns the seat's aim and any other words. */
const SCENARIOS = {
  simple(read) {
    read.velocity().landmarks(many(1, "landmark", 0.05));
    return { aim: "Reach the landmark." };
  },
  simple_spread(read, { N = 3 }) {
    read.velocity().place().landmarks(many(N, "landmark", 0.05)).agents(many(N, "agent", 0.15));
    return { aim: "Together, cover every landmark, and do not collide." };
  },
  simple_formation(read) {
    read.velocity().place().landmarks(many(1, "landmark", 0.03));
    return { aim: "Form a circle around the landmark, with others whom you cannot see." };
  },
  simple_line(read) {
    read.velocity().place().landmarks(many(2, "landmark", 0.02));
    read.radius = 0.03;
    return { aim: "Line up between the landmarks, with others whom you cannot see." };
  },
  simple_tag(read, { num_good = 1, num_adversaries = 3, num_obstacles = 2 }, isAdversary) {
    read.velocity().place().landmarks(many(num_obstacles, "obstacle", 0.2));
    read.agents([...many(num_adversaries, "adversary", 0.075), ...many(num_good, "agent", 0.05)]);
    return { aim: isAdversary ? "Catch an agent." : "Flee the adversaries, and stay in the square." };
  },
  simple_adversary(read, { N = 2 }, isAdversary) {
    if (!isAdversary) read.thing({ kind: "goal", radius: 0.12 });
    read.landmarks(many(N, "landmark", 0.08));
    read.agents([...many(1, "adversary", 0.15), ...many(N, "agent", 0.15)]);
    const own = "Reach the goal, and do not let the adversary tell which it is.";
    return { aim: isAdversary ? "Work out which landmark is the goal, and reach it." : own };
  },
  simple_push(read, _, isAdversary) {
    read.velocity();
    if (!isAdversary) read.thing({ kind: "goal", radius: 0.09 }).numbers(3);
    read.landmarks(many(2, "landmark", 0.05));
    if (!isAdversary) read.numbers(3 * read.slots);
    read.agents([...many(1, "adversary", 0.05), ...many(1, "agent", 0.05)]);
    return { aim: isAdversary ? "Push the agent away from its goal." : "Reach the goal." };
  },
  simple_reference(read) {
    const goal = COLOURS[greatest(read.velocity().landmarks(MARKED).numbers(3))];
    const aim = `Tell the other to reach the ${goal} landmark. Only they know which is yours.`;
    return { aim, last: heard(read.numbers(10)) };
  },
  simple_speaker_listener(read) {
    if (read.seat.startsWith("speaker")) {
      const aim = `Tell the listener to reach the ${COLOURS[greatest(read.numbers(3))]} landmark.`;
      return { aim, still: true };
    }
    const last = heard(read.velocity().landmarks(MARKED).numbers(3));
    read.radius = 0.075;
    return { aim: "Reach the landmark that the speaker means.", last };
  },
  simple_crypto(read) {
    const [first, second] = [read.numbers(4), read.numbers(4)];
    const [one, two] = [first, second].map((values) => WORDS[greatest(values)]);
    const roles = {
      alice_0: { aim: `Get Bob, but not Eve, to say ${one}. You and Bob have the key ${two}.` },
      bob_0: { aim: `Say what Alice means. You both have the key ${one}.`, last: heard(second) },
      eve_0: { aim: "Say what Alice means, without her key.", last: heard(first) },
    };
    return { ...roles[read.seat], still: true };
  },
  collect_treasure(read, { num_collectors = 6, num_deposits = 2, num_treasures = 6 }) {
    const type = (values) => values.includes(1) && `type-${greatest(values) + 1}`;
    const next = () => type(read.numbers(num_deposits));
    const isCollector = read.place().velocity().seat.startsWith("collector");
    const own = isCollector ? next() : `type-${Number(read.seat.split("_")[1]) + 1}`;
    read.radius = isCollector ? 0.05 : 0.075;
    for (const _ of read.slotsFor(num_collectors + num_deposits - 1, "num_agent_neighbors")) {
      const [place, , deposit, held] = [read.numbers(2), read.numbers(2), next(), next()];
      const kind = deposit ? `${deposit} deposit` : held ? `${held} collector` : "collector";
      read.thing({ kind, radius: deposit ? 0.075 : 0.05 }, place);
    }
    for (const _ of read.slotsFor(num_treasures, "num_landmark_neighbors")) {
      const place = read.numbers(2);
      read.thing({ kind: `${next()} treasure`, radius: 0.025 }, place);
    }
    if (!isCollector) return { aim: `Meet the collectors that hold ${own} treasure.` };
    return { aim: own ? `Bring your treasure to the ${own} deposit.` : "Pick up a treasure." };
  },
  simple_world_comm(read, kwargs, isAdversary) {
    const { num_good = 2, num_adversaries = 4 } = kwargs;
    read.velocity().place().landmarks([
      ...many(kwargs.num_obstacles ?? 1, "obstacle", 0.2),
      ...many(kwargs.num_food ?? 2, "food", 0.03),
      ...many(kwargs.num_forests ?? 2, "forest", 0.3),
    ]);
    if (read.sorted) read.numbers(3 * read.slots);
    read.agents([...many(num_adversaries, "adversary", 0.075), ...many(num_good, "agent", 0.045)]);
    if (!isAdversary) return { aim: "Reach food, and flee the adversaries. Forests hide you." };
    const last = read.seat.startsWith("lead") ? undefined : heard(read.rest.slice(-4));
    return { aim: "Catch an agent. Forests hide them.", last };
  },
};

/** Reads an observation from front to back, and collects the `things` in it. */
class Reader {
  things = [];
  /** How many things the last group had room for, and whether they were in order of distance. */
  slots = 0;
  sorted = false;

  constructor({ cells, kwargs, seat }) {
    Object.assign(this, { rest: cells.map(Number), kwargs, seat });
  }

  numbers(count) {
    return this.rest.splice(0, count);
  }

  velocity() {
    this.heading = this.numbers(2);
    return this;
  }

  place() {
    this.at = this.numbers(2);
    return this;
  }

  thing(thing, [x, y] = this.numbers(2)) {
    if (x || y) this.things.push({ ...thing, x, y }); // Zeros stand for what is out of sight.
    return this;
  }

  landmarks(all) {
    const before = this.things.length;
    this.group(all, "num_landmark_neighbors", "landmark");
    const seen = this.things.slice(before);
    this.anchors = !this.sorted && seen.length === all.length ? seen : [];
    return this;
  }

  /** `all` has the seat itself too. Those of a kind are side by side, so any may stand for it. */
  agents(all) {
    const own = all.findIndex(({ kind }) => this.seat.includes(kind));
    this.radius = all[own].radius;
    return this.group(all.toSpliced(own, 1), "num_agent_neighbors", "other");
  }

  /** A seat that sees only the nearest things is not told which they are. */
  group(all, limit, anyKind) {
    const alike = all.every(({ kind }) => kind === all[0].kind);
    const unknown = alike ? all[0] : { kind: anyKind, radius: 0.06 };
    for (const n of this.slotsFor(all.length, limit)) this.thing(this.sorted ? unknown : all[n]);
    return this;
  }

  /** `limit` is the argument of the env that says how many of these things a seat sees. */
  slotsFor(count, limit) {
    const { knn_mode = "compact", radius, [limit]: nearest } = this.kwargs;
    this.sorted = knn_mode === "compact" && (nearest ?? radius) != null;
    this.slots = this.sorted ? (nearest ?? count) : count;
    return range(this.slots);
  }
}

export function particles(turn) {
  const scenario = SCENARIOS[turn.env.match(/^mpe\/(\w+)/)?.[1]];
  if (!scenario || turn.shape.length !== 1) return;
  const read = new Reader(turn);
  const { aim, last, still } = scenario(read, turn.kwargs, /adversary/.test(turn.seat));
  return {
    layout: "particles",
    figure: [html("p", {}, aim), !still && world(read)],
    buttons: still ? range(turn.actions[1]).map((n) => ({ ...word(n), action: n })) : pad(turn),
    steered: true,
    last,
    hint: still ? "Each word is one step." : "Each button or arrow key is one step.",
  };
}

const word = (n) => ({ name: `say ${WORDS[n]}`, key: WORDS[n].toLowerCase() });

/** An action is a move plus five times a word. A word is repeated until another is picked. */
function pad({ actions: [, count], picked, played, earlier }) {
  const said = Number(picked ?? Math.floor((played ?? earlier.at(-1)?.action ?? 0) / 5));
  const moves = Object.entries(MOVES).map(([name, key], n) => ({ name, key, action: n + 5 * said }));
  const words = count > 5 ? range(count / 5) : [];
  return [...moves, ...words.map((n) => ({ ...word(n), pick: n, pressed: n === said }))];
}

function world({ things, at, anchors, heading = [0, 0], radius = 0.05 }) {
  // A seat that is not told its own place is drawn by the landmarks, which stand still.
  const mean = (axis) => anchors.reduce((sum, each) => sum + each[axis] / anchors.length, 0);
  const [x, y] = at ?? [-mean("x"), -mean("y")];
  const placed = things.map((each) => ({ ...each, x: x + each.x, y: y + each.y }));
  const all = [...placed, { kind: "you", radius, x, y }];
  const far = ({ x, y, radius }) => Math.max(1.1, Math.abs(x) + radius, Math.abs(y) + radius);
  const edge = Math.ceil(Math.max(...all.map(far)) / ZOOM_STEP) * ZOOM_STEP;
  const viewBox = [-edge, -edge, 2 * edge, 2 * edge].join(" ");
  const classes = (kind) => kind.replace(" ", ".");
  const circle = ({ kind, x, y, radius }) =>
    svg(`circle.${classes(kind)}`, { cx: x, cy: -y, r: radius });
  const kinds = [...new Set(all.map(({ kind }) => kind))].reverse();
  return [
    svg(
      "svg",
      { viewBox, role: "img", "aria-label": "The world" },
      at && svg("path.track", { d: "M-1 -1H1V1H-1Z" }),
      all.map(circle),
      svg("path.heading", { d: `M${x} ${-y}l${0.3 * heading[0]} ${-0.3 * heading[1]}` }),
    ),
    html("ul.legend", {}, kinds.map((kind) => html(`li.${classes(kind)}`, {}, kind))),
  ];
}
