/** Tabular Q-learning (Watkins, 1989) from the team's lessons, for envs with few observations. */

import { existsSync, readFileSync, renameSync, writeFileSync } from "node:fs";
import {
  type Agent,
  ArenaError,
  type Lesson,
  type LessonRequest,
  legal,
  Random,
  type Report,
  type Row,
  type Setup,
  type State,
  type Value,
} from "../src/index.js";

export const DEFAULTS = {
  // Teammates must agree on these four, so they begin as DQN's do.
  capacity: 200_000,
  warmup: 1000,
  "n-step": 8,
  gamma: 0.995,
  "batch-size": 32,
  rate: 0.25,
  lr: 0.1,
  epsilon: 0.1,
  /** A file that keeps the values between processes: read at the start, written at each Save. */
  weights: "",
};

export class QLearner implements Agent {
  readonly lessons: LessonRequest;
  readonly #random: Random;
  readonly #firstAction: number;
  readonly #everyAction: Uint8Array;
  /** The value of each action, by observation. */
  #values = new Map<string, number[]>();

  constructor(
    private readonly setup: Setup,
    private readonly settings: typeof DEFAULTS,
  ) {
    const [{ name, actionSpace }] = setup.seats;
    if (actionSpace.kind !== "discrete") {
      throw new ArenaError(
        `seat ${name}: Q-learning needs discrete actions, not a ${actionSpace.kind}`,
      );
    }
    this.#random = new Random(setup.seed);
    this.#firstAction = Number(actionSpace.start);
    this.#everyAction = new Uint8Array(Number(actionSpace.n)).fill(1);

    const whole = (flag: "capacity" | "warmup" | "n-step" | "batch-size") => {
      if (Number.isInteger(settings[flag])) return settings[flag];
      throw new ArenaError(`--${flag} takes a whole number, not ${settings[flag]}`);
    };
    const { rate, gamma, weights } = settings;
    const [capacity, warmup] = [whole("capacity"), whole("warmup")].map(BigInt);
    const table = { capacity, warmup, nStep: whole("n-step"), gamma };
    this.lessons = { batchSize: whole("batch-size"), rate, table };

    if (weights && (existsSync(weights) || !setup.training)) {
      this.load({ "weights.json": readFileSync(weights) });
    }
  }

  act(rows: Row[]): Value[] {
    return rows.map(({ observation, mask }) => {
      const explores = this.setup.training && this.#random.uniform() < this.settings.epsilon;
      const allowed = this.#allowed(mask);
      const choices = explores ? allowed : best(this.#valuesOf(observation), allowed);
      return this.#firstAction + this.#random.pick(choices);
    });
  }

  learn(lesson: Lesson): Report {
    const { gamma, lr } = this.settings;
    const transitions = lesson.transitions();
    let loss = 0;
    for (const {
      observation,
      action,
      reward,
      discount,
      nextObservation,
      nextMask,
    } of transitions) {
      const next = this.#valuesOf(nextObservation);
      const target = reward + gamma * discount * next[best(next, this.#allowed(nextMask))[0]];
      const values = this.#valuesOf(observation);
      const taken = Number(action) - this.#firstAction;
      const error = target - values[taken];
      values[taken] += lr * error;
      loss += error ** 2 / transitions.length;
    }
    return { metrics: { loss, observations: this.#values.size } };
  }

  save(): State {
    const weights = Buffer.from(JSON.stringify({ version: 1, values: [...this.#values] }));
    const file = this.settings.weights;
    if (file) {
      writeFileSync(`${file}.${process.pid}`, weights);
      renameSync(`${file}.${process.pid}`, file);
    }
    return { "weights.json": weights, "random.txt": Buffer.from(String(this.#random.state)) };
  }

  load(state: State): void {
    const text = (name: string) => new TextDecoder().decode(state[name]);
    this.#values = new Map(JSON.parse(text("weights.json")).values);
    if (state["random.txt"]) this.#random.state = Number(text("random.txt"));
  }

  /** A final row's mask may allow nothing. */
  #allowed(mask?: Uint8Array): number[] {
    return legal(mask?.includes(1) ? mask : this.#everyAction);
  }

  #valuesOf(observation: Value): number[] {
    const key = JSON.stringify(observation, (_, part) =>
      typeof part === "bigint" || ArrayBuffer.isView(part) ? String(part) : part,
    );
    const values = this.#values.get(key) ?? Array.from(this.#everyAction, () => 0);
    this.#values.set(key, values);
    return values;
  }
}

/** The allowed actions that tie for the most value. */
function best(values: number[], allowed: number[]): number[] {
  const most = Math.max(...allowed.map((action) => values[action]));
  return allowed.filter((action) => values[action] === most);
}
