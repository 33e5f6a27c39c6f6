import assert from "node:assert/strict";
import { type TestContext, test } from "node:test";
import { inspect } from "node:util";
import { create, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import { Channels } from "../src/channel.js";
import * as pb from "../src/gen/marl/v1/simulator_pb.js";
import { SpaceSchema } from "../src/gen/marl/v1/space_pb.js";
import { box, discrete, type Env, tensor } from "../src/index.js";
import { type Method, SIMULATE } from "../src/methods.js";
import { join, split } from "../src/parts.js";
import { parseArguments, serve } from "../src/simulator.js";
import { decodeSpace, encodeSpace } from "../src/space.js";
import { decodeTensor, encodeTensor } from "../src/tensor.js";
import { start } from "./golden.js";
import { listening } from "./server.js";

type Command = MessageInitShape<typeof pb.SimulateResponseSchema>["body"];
type Answer = pb.SimulateRequest["body"];

const SERVERS_SIDE: Method<Command, Answer> = {
  path: SIMULATE.path,
  serialise: (body) =>
    toBinary(pb.SimulateResponseSchema, create(pb.SimulateResponseSchema, { body })),
  parse: (bytes) => fromBinary(pb.SimulateRequestSchema, bytes).body,
};

/** What three copies send to a server that gives these commands, and then ends with OK. */
async function answersTo(t: TestContext, createEnv: () => Env, commands: Command[]) {
  const answers: Answer[] = [];
  const same = (bytes: Uint8Array) => Buffer.from(bytes);
  const address = await listening<Uint8Array, Uint8Array>(
    t,
    SIMULATE.path,
    same,
    same,
    async (call) => {
      call.sendMetadata(call.metadata);
      for await (const answer of join(SERVERS_SIDE, call.iterator({ destroyOnReturn: false }))) {
        if (answers.push(answer) > commands.length) break;
        for (const bytes of split(SERVERS_SIDE, commands[answers.length - 1])) call.write(bytes);
      }
      call.end();
    },
  );
  await serve(new Channels(address), "ticket", 3, createEnv);
  return answers;
}

/** Adds its actions to its seed, and shows the sum in every field. */
function adder(): Env {
  let sum = 0;
  const show = (value: number) => {
    if (value === 13) throw new RangeError("unlucky");
    sum = value;
    const odd = sum % 2 === 1;
    const [observation, endings] = [[sum, -sum], { terminated: odd, truncated: !odd }];
    const agent = { observation, reward: sum / 2, mask: [odd, true], acting: !odd, ...endings };
    return { agents: [{ ...agent, info: odd ? { sum } : undefined }], ...endings, state: sum };
  };
  const spaces = { observationSpace: box(-99, 99, [2]), actionSpace: discrete(4) };
  return {
    declaration: { agents: [{ name: "a", ...spaces, masked: true }], stateSpace: discrete(99) },
    reset: show,
    step: async ([action]) => show(sum + Number(action)),
  };
}

test("a time step has a row for each copy that is named", async (t) => {
  const agents = [{ leaves: [encodeTensor(tensor("int64", [2], [2, 3]))] }];
  const [declared, first, second] = await answersTo(t, adder, [
    { case: "reset", value: { copies: [0, 1, 2], seeds: [10, 20, 30] } },
    { case: "step", value: { copies: [0, 2], agents, withState: true } },
  ]);
  assert(
    declared.case === "declaration" && first.case === "timeStep" && second.case === "timeStep",
  );
  assert.deepEqual([declared.value.copies, declared.value.partialSteps], [3, true]);
  assert.deepEqual(first.value.state, []);
  const [step, [agent]] = [second.value, second.value.agents];
  const text = (...columns: pb.TimeStep["terminated"][]) =>
    columns.map((c) => `${decodeTensor(c).data}`);
  assert.deepEqual(text(...agent.observation, ...step.state), ["12,-12,33,-33", "12,33"]);
  assert.deepEqual(text(agent.reward, agent.mask, agent.info.sum), ["6,16.5", "0,1,1,1", "NaN,33"]);
  assert.deepEqual(text(agent.terminated, step.terminated), ["0,1", "0,1"]);
  assert.deepEqual(text(agent.truncated, step.truncated, agent.acting), ["1,0", "1,0", "1,0"]);
});

test("an exception is a failure with its stack, and the simulator goes on", async (t) => {
  const [, failure, picture] = await answersTo(t, adder, [
    { case: "reset", value: { copies: [0], seeds: [13] } },
    { case: "render", value: {} },
  ]);
  assert.match(String(failure.value), /^RangeError: unlucky\n +at /);
  assert(picture.case === "picture" && !picture.value.dtype);
});

test("messages over gRPC's limit travel in parts, both ways", async (t) => {
  const picture = {
    dtype: "uint8" as const,
    shape: [2048, 1024, 3],
    data: new Uint8Array(6 << 20).fill(7),
  };
  const createEnv = (): Env => {
    const env = adder();
    env.declaration.agents[0].actionSpace = {
      kind: "multiBinary",
      dtype: "int8",
      shape: picture.shape,
    };
    let data = new Uint8Array();
    return {
      ...env,
      step: ([action]) => {
        data = new Uint8Array(action as Int8Array);
        return env.reset(0);
      },
      render: () => ({ ...picture, data }),
    };
  };
  const agents = [{ leaves: [encodeTensor({ ...picture, shape: [1, ...picture.shape] })] }];
  const [, , echo] = await answersTo(t, createEnv, [
    { case: "step", value: { copies: [1], agents } },
    { case: "render", value: { copy: 1 } },
  ]);
  assert(echo.case === "picture");
  assert.deepEqual(decodeTensor(echo.value), picture);
});

test("every kind of space is encoded as it is decoded", () => {
  for (const { observationSpace, actionSpace } of start.seats) {
    for (const space of [observationSpace, actionSpace].map(decodeSpace)) {
      // A float16 travels as the float32 that holds it.
      const text = (value: unknown) =>
        inspect(value, { depth: null }).replaceAll("float16", "float32");
      assert.equal(text(decodeSpace(create(SpaceSchema, encodeSpace(space)))), text(space));
    }
  }
});

test("arguments keep the names and types of their defaults", () => {
  const parse = (kwargs: string) => () => parseArguments({ a: 1, b: "x" }, kwargs);
  assert.deepEqual(parse('{"a": 2}')(), { a: 2, b: "x" });
  assert.doesNotThrow(parse('{"render_mode": "rgb_array"}'));
  assert.throws(parse('{"c": 2}'), { message: "the env has no argument 'c'. It has a, b" });
  assert.throws(parse('{"a": "2"}'), { message: "the argument 'a' must be of type number" });
  assert.throws(parse("a=2"), { message: "MARL_KWARGS must be a JSON object, not a=2" });
});
