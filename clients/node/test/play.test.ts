import assert from "node:assert/strict";
import { once } from "node:events";
import { type AddressInfo, createServer } from "node:net";
import { type TestContext, test } from "node:test";
import { create, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import * as grpc from "@grpc/grpc-js";
import { DEFAULTS, QLearner } from "../examples/q-table.js";
import * as pb from "../src/gen/marl/v1/play_pb.js";
import { type Agent, type CreateAgent, play, Random } from "../src/index.js";
import { decodeLessons, decodeRows, decodeStart } from "../src/messages.js";
import { start, turn } from "./golden.js";
import { listening } from "./server.js";

type Response = MessageInitShape<typeof pb.PlayResponseSchema>["message"];
type Request = pb.PlayRequest["message"];

const START = { case: "start", value: start } as const;
const TURN = { case: "turn", value: turn } as const;
const SAVE = { case: "save", value: { tick: turn.tick } } as const;
const END = { case: "end", value: { reason: pb.End_Reason.FINISHED } } as const;

/**
 * Plays against a server with a script for each stream. It answers each whole request with the next
 * entry: messages to send, or a status to end with.
 */
async function against(
  t: TestContext,
  createAgent: CreateAgent,
  scripts: (Response[] | grpc.status)[][],
  token = "token",
) {
  const heard: Request[] = [];
  const secrets: unknown[] = [];
  const handle = (call: grpc.ServerDuplexStream<Request, Response>) => {
    const script = scripts.shift() ?? [grpc.status.UNAVAILABLE];
    const parts: Uint8Array[] = [];
    secrets.push(...call.metadata.get("authorization"));
    call.on("end", () => call.end());
    call.on("data", (request: Request) => {
      if (request.case === "part") {
        parts.push(request.value.data);
        if (!request.value.last) return;
      }
      heard.push(parts.length ? parse(Buffer.concat(parts.splice(0))) : request);
      const next = script.shift() ?? [];
      if (typeof next === "number") call.emit("error", { code: next, details: "scripted" });
      else for (const response of next) call.write(response);
    });
  };
  const server = await listening(t, "/marl.v1.MatchService/Play", serialise, parse, handle);
  const ending = play(createAgent, { server, match: "m", token });
  const all = (kind: string) => heard.filter((r) => r.case === kind).map((r) => r.value);
  return { ending, secrets, all };
}

function parse(bytes: Buffer): Request {
  return fromBinary(pb.PlayRequestSchema, bytes).message;
}

function serialise(message: Response): Buffer {
  return Buffer.from(toBinary(pb.PlayResponseSchema, create(pb.PlayResponseSchema, { message })));
}

/** Notes each call but those of `act`, whose every answer differs. */
function spy(calls: string[]): CreateAgent {
  const random = new Random(0);
  return ({ match }): Agent => {
    calls.push(match);
    return {
      act: (rows, seat) => rows.map((row) => random.sample(seat.actionSpace, row.mask)),
      load: () => void calls.push("load"),
      learn: () => ({ metrics: { loss: calls.push("learn") } }),
      save: () => ({ large: new Uint8Array(5 << 20).fill(calls.push("save")) }),
    };
  };
}

test("after a drop the same Act and Saved are sent again, and lessons are learned once", async (t) => {
  const calls: string[] = [];
  const { ending, secrets, all } = await against(t, spy(calls), [
    [[START], [TURN], grpc.status.UNAVAILABLE],
    [grpc.status.UNAVAILABLE],
    [[START], [TURN], [SAVE], grpc.status.OK],
    [[START], [SAVE], [END]],
  ]);
  assert.equal((await ending).reason, "finished");
  assert.deepEqual(calls, ["golden", "load", "learn", "learn", "save"]);
  assert.deepEqual(secrets, ["Bearer token", ...Array(3).fill("Bearer golden-ticket")]);
  assert.deepEqual(
    all("join").map((join) => (join as pb.Join).match),
    ["m", "", "", ""],
  );
  assert.deepEqual(all("act")[1], all("act")[0]);
  const [saved, again] = all("saved") as pb.Saved[];
  assert.deepEqual(again, saved);
  assert.equal(saved.state.large.length, 5 << 20);
  assert.deepEqual([saved.progress?.updates, saved.progress?.metrics], [2n, { loss: 3.5 }]);
});

test("each match on a stream has a new agent, and its ticks count afresh", async (t) => {
  const calls: string[] = [];
  const more = { case: "end", value: { more: true } } as const;
  const next = { case: "start", value: { ...start, match: "next", state: {} } } as const;
  const { ending, all } = await against(t, spy(calls), [
    [[START], [TURN], [more, next], [TURN], [END]],
  ]);
  await ending;
  assert.deepEqual(calls, ["golden", "load", "learn", "learn", "next", "learn", "learn"]);
  assert.notDeepEqual(all("act")[1], all("act")[0]);
});

test("it gives up when the grace runs out, and at once when it is replaced", async (t) => {
  const brief = {
    case: "start",
    value: { ...start, graceSeconds: 0.1, clock: undefined },
  } as const;
  const late = await against(t, spy([]), [[[brief], grpc.status.UNAVAILABLE]]);
  await assert.rejects(late.ending, /could not rejoin in 0.1 s/);
  const replaced = await against(t, spy([]), [[[START], grpc.status.ABORTED]]);
  await assert.rejects(replaced.ending, /ABORTED: scripted/);
  assert.equal(replaced.secrets.length, 1);
});

test("on a clock it tries for longer than the grace", async (t) => {
  const value = { ...start, graceSeconds: 0, clock: create(pb.ClockSchema, { moveSeconds: 1 }) };
  const { ending } = await against(t, spy([]), [
    [[{ case: "start", value }], grpc.status.UNAVAILABLE],
    [grpc.status.UNAVAILABLE],
    [[END]],
  ]);
  assert.equal((await ending).reason, "finished");
});

test("seats that a drop freed before the first tick are taken again, and no later", async (t) => {
  const { ending, all } = await against(t, spy([]), [
    [[START], grpc.status.UNAVAILABLE],
    [grpc.status.UNAUTHENTICATED],
    [[START], [TURN], grpc.status.UNAVAILABLE],
    [grpc.status.UNAUTHENTICATED],
  ]);
  await assert.rejects(ending, /UNAUTHENTICATED/);
  assert.deepEqual(
    all("join").map((join) => (join as pb.Join).match),
    ["m", "", "m", ""],
  );
});

test("a secret that cannot be sent is refused, and not shown", async (t) => {
  const { ending } = await against(t, spy([]), [[[END]]], "token\n");
  await assert.rejects(ending, { message: "a token or a ticket must be one line of ASCII" });
});

test("an agent that fails leaves, and says why", async (t) => {
  const { ending, all } = await against(t, () => ({ act: () => [] }), [[[START], [TURN]]]);
  const reason = "seat learner: act returned 0 actions for 2 rows";
  await assert.rejects(ending, { message: reason });
  assert.deepEqual(all("leave"), [create(pb.LeaveSchema, { reason, wrongAction: true })]);
});

test("a loopback server is not reached through a proxy", async (t) => {
  const proxy = createServer((socket) => socket.destroy()).listen(0, "127.0.0.1");
  await once(proxy, "listening");
  const { env } = process;
  t.after(() => {
    process.env = env;
    proxy.close();
  });
  process.env = { http_proxy: `http://127.0.0.1:${(proxy.address() as AddressInfo).port}` };
  const { ending } = await against(t, spy([]), [[[END]]]);
  assert.equal((await ending).reason, "finished");
});

test("a Q-learner that loads another's state goes on as that one does", () => {
  const setup = decodeStart(start);
  const [seat] = setup.seats;
  const [first, second] = [1, 2].map((seed) => new QLearner({ ...setup, seed }, DEFAULTS));
  const lessons = decodeLessons(turn.lessons, seat);
  first.learn(lessons[1]);
  second.load(first.save());
  const [row] = decodeRows(turn.rows[0], seat);
  assert.deepEqual(second.act(Array(20).fill(row)), first.act(Array(20).fill(row)));
  assert.deepEqual(second.learn(lessons[1]), first.learn(lessons[1]));
});
