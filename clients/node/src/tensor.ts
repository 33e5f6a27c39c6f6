/** Tensors as typed arrays. These take the machine's byte order, which must be little-endian. */

import { create } from "@bufbuild/protobuf";
import { ArenaError } from "./errors.js";
import * as pb from "./gen/marl/v1/tensor_pb.js";

const ARRAYS = {
  bool: Uint8Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  float16: Float32Array, // Node 20 has no Float16Array.
  float32: Float32Array,
  float64: Float64Array,
};

export type Dtype = keyof typeof ARRAYS;
export type Elements<D extends Dtype = Dtype> = (typeof ARRAYS)[D]["prototype"];
export type Scalar = number | bigint;

export interface Tensor {
  dtype: Dtype;
  shape: number[];
  /** Flat, with the last index changing fastest. */
  data: Elements;
}

export function size(shape: number[]): number {
  return shape.reduce((product, length) => product * length, 1);
}

/**
 * A tensor of these elements. If an integer dtype cannot hold them it is float64 instead: a cast
 * would turn NaN into 0 and wrap 256 round, and so hide a wrong action from the server.
 */
export function tensor(dtype: Dtype, shape: number[], elements: ArrayLike<Scalar>): Tensor {
  if (elements.length !== size(shape)) {
    throw new ArenaError(`${elements.length} elements do not fill the shape [${shape}]`);
  }
  const given = Array.from(elements);
  const data = new ARRAYS[dtype](given.length);
  const wide = dtype.endsWith("int64");
  const exact = !dtype.startsWith("float");
  for (const [index, element] of given.entries()) {
    const whole = typeof element === "bigint" || Number.isInteger(element);
    if (exact && !whole) return tensor("float64", shape, given);
    const value = wide ? BigInt(element) : Number(element);
    data[index] = value;
    const fits = data[index] === value && (dtype !== "bool" || value <= 1);
    if (exact && !fits) return tensor("float64", shape, given);
  }
  return { dtype, shape, data };
}

/** A view of rows `from` to `to` − 1. */
export function slice({ dtype, shape, data }: Tensor, from: number, to: number): Tensor {
  const rest = shape.slice(1);
  const width = size(rest);
  return { dtype, shape: [to - from, ...rest], data: data.subarray(from * width, to * width) };
}

/** A flat view of one row. */
export function row(batch: Tensor, index: number): Elements {
  return slice(batch, index, index + 1).data;
}

export function decodeDtype(dtype: pb.Dtype): Dtype {
  const name = pb.Dtype[dtype]?.toLowerCase();
  if (!(name in ARRAYS)) throw new ArenaError(`the server sent the unknown dtype ${dtype}`);
  return name as Dtype;
}

export function decodeElements<D extends Dtype>(dtype: D, bytes: Uint8Array): Elements<D> {
  // A copy, since a field's bytes may lie at any offset and a typed array must be aligned.
  const { buffer } = new Uint8Array(bytes);
  if (dtype === "float16") return Float32Array.from(new Uint16Array(buffer), halfToNumber);
  return new ARRAYS[dtype](buffer);
}

export function decodeTensor(message: pb.Tensor | undefined): Tensor {
  if (!message) throw new ArenaError("the server's message lacks a tensor");
  const dtype = decodeDtype(message.dtype);
  return { dtype, shape: message.shape, data: decodeElements(dtype, message.data) };
}

/** float16 goes as the float32 that holds it here, which the server casts. */
export function encodeDtype(dtype: Dtype): pb.Dtype {
  return pb.Dtype[dtype === "float16" ? "FLOAT32" : (dtype.toUpperCase() as Uppercase<Dtype>)];
}

export function encodeTensor({ dtype, shape, data }: Tensor): pb.Tensor {
  // A copy, so that an Act which is sent again is the same whatever the agent has overwritten.
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice();
  return create(pb.TensorSchema, { dtype: encodeDtype(dtype), shape, data: bytes });
}

/** IEEE 754 binary16: a sign, five bits of exponent and ten of fraction. */
function halfToNumber(bits: number): number {
  const sign = bits >> 15 ? -1 : 1;
  const exponent = (bits >> 10) & 31;
  const fraction = (bits & 1023) / 1024;
  if (exponent === 31) return fraction ? Number.NaN : sign * Number.POSITIVE_INFINITY;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}
