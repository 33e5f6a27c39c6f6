/** Messages over 1 MiB travel in parts, since gRPC refuses large ones. */

import { create, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { PlayRequestSchema, type PlayResponse, PlayResponseSchema } from "./gen/marl/v1/play_pb.js";

const PART_BYTES = 1 << 20;

export type Request = NonNullable<MessageInitShape<typeof PlayRequestSchema>["message"]>;
export type Response = PlayResponse["message"];

/** The serialised messages that carry a request. */
export function* split(request: Request): Generator<Uint8Array> {
  const whole = serialise(request);
  if (whole.length <= PART_BYTES) return yield whole;
  for (let from = 0; from < whole.length; from += PART_BYTES) {
    const to = from + PART_BYTES;
    const part = { data: whole.subarray(from, to), last: to >= whole.length };
    yield serialise({ case: "part", value: part });
  }
}

/** The whole responses in one stream's serialised messages. */
export async function* join(
  messages: AsyncIterable<Uint8Array> | Iterable<Uint8Array>,
): AsyncGenerator<Response> {
  const parts: Uint8Array[] = [];
  for await (const bytes of messages) {
    const response = parse(bytes);
    if (response.case !== "part") {
      yield response;
      continue;
    }
    parts.push(response.value.data);
    if (response.value.last) yield parse(Buffer.concat(parts.splice(0)));
  }
}

function serialise(message: Request): Uint8Array {
  return toBinary(PlayRequestSchema, create(PlayRequestSchema, { message }));
}

function parse(bytes: Uint8Array): Response {
  return fromBinary(PlayResponseSchema, bytes).message;
}
