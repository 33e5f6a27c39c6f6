/** The two streaming calls: where each is, and its messages to and from bytes. */

import { create, fromBinary, type MessageInitShape, toBinary } from "@bufbuild/protobuf";
import * as play from "./gen/marl/v1/play_pb.js";
import * as simulator from "./gen/marl/v1/simulator_pb.js";

export interface Part {
  case: "part";
  value: { data: Uint8Array; last: boolean };
}

/** A request or a response is the oneof of its message. */
export interface Method<Sent, Received> {
  path: string;
  serialise(request: Sent | Part): Uint8Array;
  parse(bytes: Uint8Array): Received;
}

export type Request = NonNullable<MessageInitShape<typeof play.PlayRequestSchema>["message"]>;
export type Response = play.PlayResponse["message"];

export const PLAY: Method<Request, Response> = {
  path: "/marl.v1.MatchService/Play",
  serialise: (message) =>
    toBinary(play.PlayRequestSchema, create(play.PlayRequestSchema, { message })),
  parse: (bytes) => fromBinary(play.PlayResponseSchema, bytes).message,
};

export type Answer = NonNullable<MessageInitShape<typeof simulator.SimulateRequestSchema>["body"]>;
export type Command = simulator.SimulateResponse["body"];

export const SIMULATE: Method<Answer, Command> = {
  path: "/marl.v1.SimulatorService/Simulate",
  serialise: (body) =>
    toBinary(simulator.SimulateRequestSchema, create(simulator.SimulateRequestSchema, { body })),
  parse: (bytes) => fromBinary(simulator.SimulateResponseSchema, bytes).body,
};
