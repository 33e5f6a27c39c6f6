/** An agent in one match: its answers to the server's messages, whatever stream they come on. */

import { setImmediate } from "node:timers/promises";
import type { Agent, CreateAgent, Lesson, Report, Setup } from "./agent.js";
import { ArenaError } from "./errors.js";
import type * as pb from "./gen/marl/v1/play_pb.js";
import { decodeLessons, decodeRows, decodeStart, encodeActions, mapValues } from "./messages.js";
import type { Request } from "./methods.js";
import { decodeTensor, encodeTensor, type Tensor, tensor } from "./tensor.js";

export class Player {
  readonly #reports = new Reports();
  #act?: { tick: bigint; request: Request };
  #saved?: { tick: bigint; request: Request };
  #lessons: Lesson[] = [];

  private constructor(
    readonly setup: Setup,
    private readonly agent: Agent,
  ) {}

  static async start(start: pb.Start, createAgent: CreateAgent): Promise<Player> {
    const setup = decodeStart(start);
    const agent = await createAgent(setup);
    if (Object.keys(start.state).length) await agent.load?.(start.state);
    return new Player(setup, agent);
  }

  ready(): Request {
    const lessons = this.setup.training ? this.agent.lessons : undefined;
    return { case: "ready", value: { lessons, about: { pid: String(process.pid) } } };
  }

  /** A turn that comes again, after a rejoin, gets the same Act and never reaches the agent. */
  async act(turn: pb.Turn): Promise<Request> {
    const { tick } = turn;
    if (this.#act?.tick === tick) return this.#act.request;
    for (const { seat, tensors } of turn.shared) {
      await this.agent.receive?.(mapValues(tensors, decodeTensor), seat);
    }
    const actions: pb.Actions[] = [];
    for (const rows of turn.rows) actions.push(...(await this.#decide(rows)));
    this.#lessons = decodeLessons(turn.lessons, this.setup.seats[0]);
    const reports = { progress: this.#reports.takeProgress(), ...this.#reports.takeTensors() };
    this.#act = { tick, request: { case: "act", value: { tick, actions, ...reports } } };
    return this.#act.request;
  }

  /** Learns the last turn's lessons, once. */
  async learn(): Promise<void> {
    if (!this.agent.learn) return;
    for (const lesson of this.#lessons.splice(0)) {
      this.#reports.add(lesson, (await this.agent.learn(lesson)) ?? {});
      await setImmediate(); // Lets the event loop answer the server's pings.
    }
  }

  async save({ tick }: pb.Save): Promise<Request> {
    if (this.#saved?.tick === tick) return this.#saved.request;
    const value = { state: await this.agent.save?.(), progress: this.#reports.takeProgress() };
    this.#saved = { tick, request: { case: "saved", value } };
    return this.#saved.request;
  }

  async #decide(message: pb.Rows): Promise<pb.Actions[]> {
    const seat = this.setup.seats.find(({ name }) => name === message.seat);
    if (!seat) throw new ArenaError(`the server sent rows for another's seat, ${message.seat}`);
    const rows = decodeRows(message, seat, this.setup.stateSpace);
    await this.agent.observe?.(rows, seat);
    const acting = rows.filter((row) => row.acts);
    if (!acting.length) return [];
    const chosen = await this.agent.act(acting, seat);
    const decision = Array.isArray(chosen) ? { actions: chosen } : chosen;
    return [encodeActions(decision, seat, acting.length)];
  }
}

/** What has come of lessons, until a message takes it to the server. */
class Reports {
  #updates = 0n;
  #metrics: Record<string, number[]> = {};
  #priorities = new Map<bigint, number>();
  #shared: Record<string, Tensor> = {};

  add({ ids }: Lesson, { metrics = {}, priorities, shared }: Report): void {
    if (priorities && priorities.length !== ids.length) {
      throw new ArenaError(`learn returned ${priorities.length} priorities for ${ids.length} rows`);
    }
    this.#updates++;
    for (const [name, value] of Object.entries(metrics)) {
      this.#metrics[name] ??= [];
      this.#metrics[name].push(value);
    }
    for (const [index, value] of priorities?.entries() ?? []) {
      this.#priorities.set(ids[index], value);
    }
    Object.assign(this.#shared, shared);
  }

  takeProgress() {
    if (!this.#updates) return undefined;
    const progress = { updates: this.#updates, metrics: mapValues(this.#metrics, mean) };
    this.#updates = 0n;
    this.#metrics = {};
    return progress;
  }

  takeTensors() {
    const count = this.#priorities.size;
    const ids = encodeTensor(tensor("int64", [count], [...this.#priorities.keys()]));
    const values = encodeTensor(tensor("float64", [count], [...this.#priorities.values()]));
    const shared = mapValues(this.#shared, encodeTensor);
    this.#priorities.clear();
    this.#shared = {};
    return { priorities: count ? { ids, values } : undefined, shared };
  }
}

function mean(values: number[]): number {
  return values.reduce((sum, value) => sum + value) / values.length;
}
