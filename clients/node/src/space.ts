/** Gymnasium's spaces, and their values to and from one tensor per leaf. */

import type { MessageInitShape } from "@bufbuild/protobuf";
import { ArenaError } from "./errors.js";
import type * as pb from "./gen/marl/v1/space_pb.js";
import {
  type Dtype,
  decodeDtype,
  decodeTensor,
  type Elements,
  encodeDtype,
  encodeTensor,
  row,
  type Scalar,
  size,
  type Tensor,
  tensor,
} from "./tensor.js";

/** `low`, `high`, `nvec` and `start` are flat, with an entry for each element. */
export type LeafSpace = { dtype: Dtype; shape: number[] } & (
  | { kind: "box"; low: Elements; high: Elements }
  | { kind: "discrete"; n: Scalar; start: Scalar }
  | { kind: "multiDiscrete"; nvec: Elements; start: Elements }
  | { kind: "multiBinary" }
  | { kind: "text"; minLength: number; maxLength: number; charset: string }
);

export type Space =
  | LeafSpace
  | { kind: "dict"; keys: string[]; spaces: Space[] }
  | { kind: "tuple"; spaces: Space[] };

/**
 * A Discrete's value is a number, or a bigint beyond 2^53. A Text's is a string, a Dict's an object
 * and a Tuple's an array. The others are flat typed arrays; in an action, plain arrays will do.
 */
export type Value = Scalar | string | Elements | Value[] | { [key: string]: Value };

/** Of float32, with the same bounds everywhere. */
export function box(low: number, high: number, shape: number[]): Space {
  const bound = (value: number) => new Float32Array(size(shape)).fill(value);
  return { kind: "box", dtype: "float32", shape, low: bound(low), high: bound(high) };
}

/** The integers from 0 to `n` − 1. */
export function discrete(n: number): Space {
  return { kind: "discrete", dtype: "int64", shape: [], n, start: 0 };
}

export function encodeSpace(space: Space): MessageInitShape<typeof pb.SpaceSchema> {
  const array = ({ dtype, shape }: LeafSpace, data: Elements) =>
    encodeTensor({ dtype, shape, data });
  switch (space.kind) {
    case "box": {
      const [low, high] = [array(space, space.low), array(space, space.high)];
      return { kind: { case: "box", value: { shape: space.shape, low, high } } };
    }
    case "discrete": {
      const [n, start] = [space.n, space.start].map(BigInt);
      return { kind: { case: "discrete", value: { n, start, dtype: encodeDtype(space.dtype) } } };
    }
    case "multiDiscrete": {
      const [nvec, start] = [array(space, space.nvec), array(space, space.start)];
      return { kind: { case: "multiDiscrete", value: { nvec, start } } };
    }
    case "multiBinary":
      return { kind: { case: "multiBinary", value: space } };
    case "text":
      return { kind: { case: "text", value: space } };
    case "dict": {
      const value = { keys: space.keys, spaces: space.spaces.map(encodeSpace) };
      return { kind: { case: "dict", value } };
    }
    case "tuple":
      return { kind: { case: "tuple", value: { spaces: space.spaces.map(encodeSpace) } } };
  }
}

export function decodeSpace(message: pb.Space | undefined): Space {
  const kind = message?.kind;
  switch (kind?.case) {
    case "box": {
      const { shape } = kind.value;
      const [low, high] = [kind.value.low, kind.value.high].map(decodeTensor);
      const bounds = { low: broadcast(low, shape), high: broadcast(high, shape) };
      return { kind: "box", dtype: low.dtype, shape, ...bounds };
    }
    case "discrete": {
      const [n, start] = [kind.value.n, kind.value.start].map(narrow);
      return { kind: "discrete", dtype: decodeDtype(kind.value.dtype), shape: [], n, start };
    }
    case "multiDiscrete": {
      const { dtype, shape, data: nvec } = decodeTensor(kind.value.nvec);
      const start = decodeTensor(kind.value.start).data;
      return { kind: "multiDiscrete", dtype, shape, nvec, start };
    }
    case "multiBinary":
      return { kind: "multiBinary", dtype: "int8", shape: kind.value.shape };
    case "text": {
      const { minLength, maxLength, charset } = kind.value;
      return { kind: "text", dtype: "uint32", shape: [maxLength], minLength, maxLength, charset };
    }
    case "dict":
      return { kind: "dict", keys: kind.value.keys, spaces: kind.value.spaces.map(decodeSpace) };
    case "tuple":
      return { kind: "tuple", spaces: kind.value.spaces.map(decodeSpace) };
    default:
      throw new ArenaError("the server sent a kind of space that this client does not know");
  }
}

/** A value of `space`, whose leaves' values `leaf` gives in depth-first order. */
export function assemble(space: Space, leaf: (space: LeafSpace) => Value): Value {
  if (space.kind !== "dict" && space.kind !== "tuple") return leaf(space);
  const parts = space.spaces.map((part) => assemble(part, leaf));
  if (space.kind === "tuple") return parts;
  return Object.fromEntries(space.keys.map((key, index) => [key, parts[index]]));
}

/** The value in one row of a batch. */
export function valueAt(space: Space, leaves: Tensor[], index: number): Value {
  let next = 0;
  return assemble(space, ({ kind }) => {
    const elements = row(leaves[next++], index);
    if (kind === "discrete") return narrow(elements[0]);
    if (kind !== "text") return elements;
    const text = Array.from(elements as Uint32Array, (code) => String.fromCodePoint(code));
    return text.slice(0, text.findLastIndex((character) => character !== "\0") + 1).join("");
  });
}

/** The batch that has these values as its rows. */
export function toLeaves(space: Space, values: Value[]): Tensor[] {
  if (space.kind !== "dict" && space.kind !== "tuple") {
    const elements = values.flatMap((value) => elementsOf(space, value));
    return [tensor(space.dtype, [values.length, ...space.shape], elements)];
  }
  return space.spaces.flatMap((part, index) => {
    const key = space.kind === "dict" ? space.keys[index] : index;
    const entries = values.map((value) => (value as Record<string, Value> | undefined)?.[key]);
    if (entries.includes(undefined)) throw new ArenaError(`a ${space.kind} lacks '${key}'`);
    return toLeaves(part, entries as Value[]);
  });
}

/** A number, if that is exact. */
export function narrow(integer: Scalar): Scalar {
  return Number.isSafeInteger(Number(integer)) ? Number(integer) : integer;
}

function elementsOf(space: LeafSpace, value: Value): Scalar[] {
  const count = size(space.shape);
  let elements: unknown[] = ArrayBuffer.isView(value) ? [...value] : [value as unknown].flat(32);
  if (space.kind === "text" && typeof value === "string") {
    elements = Array.from(value, (character) => character.codePointAt(0));
    while (elements.length < count) elements.push(0);
  }
  if (elements.length === count && elements.every(isScalar)) return elements;
  throw new ArenaError(`'${value}' does not fit a ${space.kind} of shape [${space.shape}]`);
}

function isScalar(element: unknown): element is Scalar {
  return typeof element === "number" || typeof element === "bigint";
}

function broadcast({ dtype, data }: Tensor, shape: number[]): Elements {
  if (data.length === size(shape)) return data;
  return tensor(dtype, shape, new Array(size(shape)).fill(data[0])).data;
}
