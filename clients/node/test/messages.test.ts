import assert from "node:assert/strict";
import { test } from "node:test";
import { fromBinary } from "@bufbuild/protobuf";
import { PlayRequestSchema } from "../src/gen/marl/v1/play_pb.js";
import { Random, type Space, tensor, WrongAction } from "../src/index.js";
import { decodeLessons, decodeRows, decodeStart, encodeActions } from "../src/messages.js";
import { PLAY } from "../src/methods.js";
import { join } from "../src/parts.js";
import { toLeaves } from "../src/space.js";
import { decodeTensor } from "../src/tensor.js";
import { bytes, start, turn } from "./golden.js";

const { seats, teammates } = decodeStart(start);
const rows = turn.rows.map((message, index) => decodeRows(message, seats[index]));
const [learner, dials, dtypes, nested] = seats;

/** In the JSON's terms. Numbers are compared as text, so that the 64-bit ones can be strings. */
function plain(value: unknown): unknown {
  if (["number", "bigint", "boolean"].includes(typeof value)) {
    return String(typeof value === "boolean" ? Number(value) : value);
  }
  if (!value || typeof value !== "object") return value;
  if (Symbol.iterator in value) return Array.from(value as Iterable<unknown>, plain);
  const entries = Object.entries(value).filter(([key]) => key !== "text");
  return Object.fromEntries(entries.map(([key, entry]) => [rename(key), plain(entry)]));
}

function rename(key: string): string {
  return key === "data" ? "values" : key.replace(/[A-Z]/, (capital) => `_${capital.toLowerCase()}`);
}

function assertSame(actual: unknown, expected: unknown): void {
  assert.deepEqual(plain(actual), plain(expected));
}

function json(name: string) {
  return JSON.parse(bytes(name).toString());
}

function asInJson(space: Space): unknown {
  if ("spaces" in space) return { ...space, spaces: space.spaces.map(asInJson) };
  const { dtype, shape, ...rest } = space;
  return space.kind === "text" ? rest : { ...space, kind: rename(space.kind) };
}

test("every space is decoded", () => {
  const expected = json("start.json");
  for (const [index, seat] of [...seats, ...teammates].entries()) {
    const { name, observation_space, action_space } = [...expected.seats, ...expected.teammates][
      index
    ];
    assert.equal(seat.name, name);
    assertSame(asInJson(seat.observationSpace), observation_space);
    assertSame(asInJson(seat.actionSpace), action_space);
  }
});

test("every dtype and column of the rows is decoded", () => {
  for (const [index, { seat, observation, mask, ...columns }] of json("turn.json").rows.entries()) {
    const own = rows[index];
    const observations = own.map((row) => row.observation);
    assertSame(toLeaves(seats[index].observationSpace, observations), observation);
    assertSame(
      own.flatMap((row) => [...(row.mask ?? [])]),
      mask?.values ?? [],
    );
    for (const name of Object.keys(columns)) {
      assertSame(
        own.map((row) => row[name as keyof typeof row]),
        columns[name],
      );
    }
  }
  assert.deepEqual(rows[3][0].observation, {
    words: "é雪🎲",
    "a/b~c": [Int8Array.of(1, 0, 0, 0), { speed: Float64Array.of(-2.5) }],
    bounds: Float32Array.of(0.25, -100),
    far: 2n ** 53n + 1n,
  });
});

test("lessons are cut into batches of transitions", () => {
  const [first, second] = decodeLessons(turn.lessons, learner);
  assertSame([...first.ids, ...second.ids], json("turn.json").lessons.ids.values);
  assert.deepEqual(second.probabilities, Float64Array.of(0.25, 0.5));
  assert.deepEqual(second.transitions()[0], {
    observation: Float32Array.of(0.25, 0),
    mask: Uint8Array.of(1, 0, 1),
    action: 1,
    reward: -1,
    discount: 0,
    nextObservation: Float32Array.of(0, 0.25),
    nextMask: Uint8Array.of(0, 0, 0),
    last: true,
  });
});

test("parts are joined into their message", async () => {
  const whole = [];
  const parts = [0, 1, 2].map((part) => bytes(`turn.part${part}.binpb`));
  for await (const { value } of join(PLAY, parts)) {
    whole.push(value);
  }
  assert.deepEqual(whole, [turn]);
});

test("random moves keep to the masks, and actions are encoded as the golden Act's", () => {
  const { message } = fromBinary(PlayRequestSchema, bytes("act.binpb"));
  assert(message.case === "act");
  const expected = message.value.actions;
  const random = new Random(0);
  for (const [index, seat] of [learner, dials, dtypes, nested].entries()) {
    const actions = rows[index]
      .filter((row) => row.acts)
      .map((row) => (seat.masked ? random.sample(seat.actionSpace, row.mask) : row.observation));
    const sent = encodeActions({ actions }, seat, actions.length).action.map(decodeTensor);
    const golden = expected[index].action.map(decodeTensor);
    const widened = golden.map((t) => (t.dtype === "float16" ? { ...t, dtype: "float32" } : t));
    assert.deepEqual(sent, widened);
  }
});

test("a number that its dtype cannot hold reaches the server unchanged", () => {
  for (const wrong of [256, -1, 0.5, Number.NaN]) {
    assert.deepEqual(tensor("uint8", [1], [wrong]).data, Float64Array.of(wrong));
  }
});

test("an action of the wrong form is refused, and its seat is named", () => {
  for (const actions of [[], [[1]], ["ab"], [{}]]) {
    const refusal = { name: WrongAction.name, message: /^seat dials: / };
    assert.throws(() => encodeActions({ actions }, dials, 1), refusal);
  }
});
