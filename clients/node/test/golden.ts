/** The golden messages, which every client's tests share. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { fromBinary } from "@bufbuild/protobuf";
import { PlayResponseSchema } from "../src/gen/marl/v1/play_pb.js";

export function bytes(name: string): Buffer {
  return readFileSync(new URL(`../../../../tests/golden/${name}`, import.meta.url));
}

const [first, second] = ["start.binpb", "turn.binpb"].map(
  (name) => fromBinary(PlayResponseSchema, bytes(name)).message,
);
assert(first.case === "start" && second.case === "turn");

export const start = first.value;
export const turn = second.value;
