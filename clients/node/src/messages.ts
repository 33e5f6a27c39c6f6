/** The play loop's messages, to and from what an agent deals in. */

import { create } from "@bufbuild/protobuf";
import type { Decision, Ending, Lesson, Row, Seat, Setup, Transition } from "./agent.js";
import { ArenaError, WrongAction } from "./errors.js";
import type { Seat as SeatMessage } from "./gen/marl/v1/env_pb.js";
import * as pb from "./gen/marl/v1/play_pb.js";
import { decodeSpace, type Space, toLeaves, valueAt } from "./space.js";
import { decodeElements, decodeTensor, encodeTensor, row, slice, type Tensor } from "./tensor.js";

export function decodeStart(start: pb.Start): Setup {
  return {
    match: start.match,
    env: start.env?.env?.id ?? "",
    seats: start.seats.map(decodeSeat),
    teammates: start.teammates.map(decodeSeat),
    stateSpace: start.stateSpace && decodeSpace(start.stateSpace),
    copies: start.copies,
    training: start.training,
    seed: start.seed,
    steps: Number(start.steps),
    clock: start.clock,
  };
}

function decodeSeat(seat: SeatMessage): Seat {
  return {
    name: seat.name,
    index: seat.index,
    observationSpace: decodeSpace(seat.observationSpace),
    actionSpace: decodeSpace(seat.actionSpace),
    observationPaths: seat.observationLeaves.map((leaf) => leaf.path),
    actionPaths: seat.actionLeaves.map((leaf) => leaf.path),
    masked: seat.masked,
  };
}

export function decodeRows(rows: pb.Rows, seat: Seat, stateSpace?: Space): Row[] {
  const episode = decodeElements("int64", rows.episode);
  const move = decodeElements("int32", rows.move);
  const reward = decodeElements("float64", rows.reward);
  const observation = rows.observation.map(decodeTensor);
  const state = rows.state.map(decodeTensor);
  const mask = rows.mask && decodeTensor(rows.mask);
  return Array.from(decodeElements("int32", rows.copy), (copy, i) => ({
    copy,
    episode: episode[i],
    move: move[i],
    observation: valueAt(seat.observationSpace, observation, i),
    mask: maskAt(mask, i),
    reward: reward[i],
    terminated: Boolean(rows.terminated[i]),
    truncated: Boolean(rows.truncated[i]),
    void: Boolean(rows.void[i]),
    acts: Boolean(rows.acts[i]),
    info: rows.infoJson[i] ? JSON.parse(rows.infoJson[i]) : undefined,
    state: stateSpace && valueAt(stateSpace, state, i),
  }));
}

/** `seat` is any of the team's, since their spaces are equal unless the table is joint. */
export function decodeLessons(lessons: pb.Lessons | undefined, seat: Seat): Lesson[] {
  if (!lessons?.count) return [];
  const all = mapValues(lessons.columns, decodeTensor);
  const ids = decodeTensor(lessons.ids).data as BigInt64Array;
  const chances = lessons.probabilities && decodeElements("float64", lessons.probabilities.data);
  const batchSize = ids.length / lessons.count;
  return Array.from({ length: lessons.count }, (_, index) => {
    const [from, to] = [index * batchSize, (index + 1) * batchSize];
    const columns = mapValues(all, (column) => slice(column, from, to));
    return {
      columns,
      transitions: () => transitions(columns, seat),
      ids: ids.subarray(from, to),
      probabilities: chances?.subarray(from, to),
    };
  });
}

function transitions(columns: Record<string, Tensor>, seat: Seat): Transition[] {
  if (!columns.reward) throw new ArenaError("a joint table's lesson has only `columns`");
  const leaves = (name: string, paths: string[]) => paths.map((path) => columns[name + path]);
  const observation = leaves("observation", seat.observationPaths);
  const nextObservation = leaves("next_observation", seat.observationPaths);
  const action = leaves("action", seat.actionPaths);
  return Array.from(columns.reward.data as Float64Array, (reward, i) => ({
    observation: valueAt(seat.observationSpace, observation, i),
    mask: maskAt(columns.mask, i),
    action: valueAt(seat.actionSpace, action, i),
    reward,
    discount: Number(columns.discount.data[i]),
    nextObservation: valueAt(seat.observationSpace, nextObservation, i),
    nextMask: maskAt(columns.next_mask, i),
    last: Boolean(columns.last.data[i]),
  }));
}

function maskAt(masks: Tensor | undefined, index: number): Uint8Array | undefined {
  return masks && (row(masks, index) as Uint8Array);
}

export function encodeActions(decision: Decision, seat: Seat, count: number): pb.Actions {
  try {
    const given = decision?.actions?.length ?? "no";
    if (given !== count) throw new ArenaError(`act returned ${given} actions for ${count} rows`);
    return create(pb.ActionsSchema, {
      seat: seat.name,
      action: toLeaves(seat.actionSpace, decision.actions).map(encodeTensor),
      extras: mapValues(decision.extras ?? {}, encodeTensor),
      resign: decision.resign,
    });
  } catch (error) {
    throw error instanceof ArenaError
      ? new WrongAction(`seat ${seat.name}: ${error.message}`)
      : error;
  }
}

export function decodeEnd({ reason, detail }: pb.End): Ending {
  const name = pb.End_Reason[reason] ?? "UNSPECIFIED";
  return { reason: name.toLowerCase() as Ending["reason"], detail };
}

export function mapValues<A, B>(record: Record<string, A>, map: (a: A) => B): Record<string, B> {
  return Object.fromEntries(Object.entries(record).map(([key, value]) => [key, map(value)]));
}
