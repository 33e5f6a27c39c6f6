/** What an agent is, and what it is given. proto/marl/v1/play.proto explains each field. */

import type { MessageInitShape } from "@bufbuild/protobuf";
import type { LessonRequestSchema } from "./gen/marl/v1/play_pb.js";
import type { Space, Value } from "./space.js";
import type { Tensor } from "./tensor.js";

export type Awaitable<T> = T | Promise<T>;

/** Plays one player's seats for one match. Only `act` is needed. */
export interface Agent {
  /** One action for each row. The rows are those of one seat that must act. */
  act(rows: Row[], seat: Seat): Awaitable<Value[] | Decision>;
  /** Called before `act` with all the seat's rows, the final ones too. */
  observe?(rows: Row[], seat: Seat): Awaitable<void>;
  /** Asks for batches from the team's table, which `learn` gets while the envs step. */
  lessons?: LessonRequest;
  learn?(lesson: Lesson): Awaitable<Report | undefined>;
  /** Takes what the teammate in `seat` gave as `Report.shared`. */
  receive?(tensors: Record<string, Tensor>, seat: string): Awaitable<void>;
  save?(): Awaitable<State>;
  load?(state: State): Awaitable<void>;
}

/** Called once for each match, so several times in a tournament. */
export type CreateAgent = (setup: Setup) => Awaitable<Agent>;

export type LessonRequest = MessageInitShape<typeof LessonRequestSchema>;

/** Bytes by file name. */
export type State = Record<string, Uint8Array>;

export interface Setup {
  match: string;
  /** The env's id. */
  env: string;
  seats: Seat[];
  teammates: Seat[];
  stateSpace?: Space;
  copies: number;
  /** Whether to explore and learn. */
  training: boolean;
  seed: number;
  /** The match's budget; 0 if it has none. */
  steps: number;
  clock?: { moveSeconds: number; reserveSeconds: number };
}

export interface Seat {
  name: string;
  index: number;
  observationSpace: Space;
  actionSpace: Space;
  /** The JSON Pointers of the spaces' leaves, which name a lesson's columns. */
  observationPaths: string[];
  actionPaths: string[];
  masked: boolean;
}

export interface Row {
  copy: number;
  episode: bigint;
  move: number;
  observation: Value;
  /** Entry i says whether the action `start + i` is legal. */
  mask?: Uint8Array;
  /** All that the seat earned since its previous row. */
  reward: number;
  terminated: boolean;
  truncated: boolean;
  void: boolean;
  /** A row that does not act is its episode's last. */
  acts: boolean;
  /** These two are present if the match grants them. */
  info?: Record<string, unknown>;
  state?: Value;
}

export interface Decision {
  actions: Value[];
  /** Values for the team's table, with a row for each action. */
  extras?: Record<string, Tensor>;
  /** The positions of the rows that resign. They still need actions, which are ignored. */
  resign?: number[];
}

/** One batch from the team's table. */
export interface Lesson {
  columns: Record<string, Tensor>;
  /** The same, a row at a time. A joint table has only `columns`. */
  transitions(): Transition[];
  ids: BigInt64Array;
  /** The chance that a draw had of taking each row; absent if all had the same. */
  probabilities?: Float64Array;
}

/** Its target is `reward + gamma * discount * value(nextObservation)`. */
export interface Transition {
  observation: Value;
  mask?: Uint8Array;
  action: Value;
  reward: number;
  discount: number;
  nextObservation: Value;
  nextMask?: Uint8Array;
  last: boolean;
}

/** What came of a lesson. It travels with the next Act. */
export interface Report {
  /** Each is averaged over the lessons since then. */
  metrics?: Record<string, number>;
  /** One for each of the lesson's rows. */
  priorities?: number[];
  /** For the teammates' `receive`. */
  shared?: Record<string, Tensor>;
}

/** How a match or a tournament ended. */
export interface Ending {
  reason: "finished" | "left" | "deleted" | "failed" | "unspecified";
  detail: string;
}
