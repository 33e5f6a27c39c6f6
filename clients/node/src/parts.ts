/** Messages over 1 MiB travel in parts, since gRPC refuses large ones. */

import type { Method, Part } from "./methods.js";

const PART_BYTES = 1 << 20;

/** The serialised messages that carry a request. */
export function* split<Sent>(
  { serialise }: Method<Sent, unknown>,
  request: Sent,
): Generator<Uint8Array> {
  const whole = serialise(request);
  if (whole.length <= PART_BYTES) return yield whole;
  for (let from = 0; from < whole.length; from += PART_BYTES) {
    const to = from + PART_BYTES;
    const part = { data: whole.subarray(from, to), last: to >= whole.length };
    yield serialise({ case: "part", value: part });
  }
}

/** The whole responses in one stream's serialised messages. */
export async function* join<Received>(
  { parse }: Method<never, Received>,
  messages: AsyncIterable<Uint8Array> | Iterable<Uint8Array>,
): AsyncGenerator<Received> {
  const parts: Uint8Array[] = [];
  for await (const bytes of messages) {
    const response = parse(bytes);
    if (!isPart(response)) {
      yield response;
      continue;
    }
    parts.push(response.value.data);
    if (response.value.last) yield parse(Buffer.concat(parts.splice(0)));
  }
}

function isPart(response: unknown): response is Part {
  return (response as Part).case === "part";
}
