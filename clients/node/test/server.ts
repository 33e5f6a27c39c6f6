/** A gRPC server for one test. */

import type { TestContext } from "node:test";
import * as grpc from "@grpc/grpc-js";

/** Serves one streaming method on loopback until the test ends, and resolves to its address. */
export async function listening<Request, Response>(
  t: TestContext,
  path: string,
  serialise: grpc.serialize<Response>,
  parse: grpc.deserialize<Request>,
  handle: grpc.handleBidiStreamingCall<Request, Response>,
): Promise<string> {
  const server = new grpc.Server();
  server.register(path, handle, serialise, parse, "bidi");
  t.after(() => server.forceShutdown());
  const port = await new Promise((resolve) => {
    server.bindAsync("127.0.0.1:0", grpc.ServerCredentials.createInsecure(), (_, n) => resolve(n));
  });
  return `127.0.0.1:${port}`;
}
