/** One call of `Play` or `Simulate`, on a connection of its own. */

import * as grpc from "@grpc/grpc-js";
import type { Channels } from "./channel.js";
import { ArenaError } from "./errors.js";
import type { Method } from "./methods.js";
import { join, split } from "./parts.js";

const CLOSE_MS = 5_000;

/** The stream broke without the server meaning it to, so another may take its place. */
export class Dropped extends ArenaError {
  override name = "Dropped";

  constructor(
    server: string,
    readonly detail: string,
  ) {
    super(`lost the server at ${server}: ${detail}`);
  }
}

/** The server does not know the secret. */
export class Unrecognised extends ArenaError {
  override name = "Unrecognised";
}

export class Stream<Request, Response> {
  readonly #client: grpc.Client;
  readonly #call: grpc.ClientDuplexStream<Uint8Array, Uint8Array>;
  readonly #status: Promise<grpc.StatusObject>;
  #over = false;
  #timedOut = false;
  #written = () => {};

  constructor(
    private readonly method: Method<Request, Response>,
    private readonly channels: Channels,
    secret?: string,
  ) {
    // grpc-js would refuse it too, in an error that shows the secret.
    if (/[^ -~]/.test(secret ?? "")) {
      throw new ArenaError("a token or a ticket must be one line of ASCII");
    }
    const metadata = new grpc.Metadata();
    if (secret) metadata.set("authorization", `Bearer ${secret}`);
    this.#client = channels.open();
    this.#call = this.#client.makeBidiStreamRequest(
      method.path,
      (bytes: Uint8Array) => Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length),
      (bytes): Uint8Array => bytes,
      metadata,
    );
    this.#call.on("error", () => {}); // The status says the same.
    this.#status = new Promise((resolve) => {
      this.#call.on("status", (status) => {
        this.#over = true;
        this.#written();
        resolve(status);
      });
    });
  }

  /** The server's messages. After them it throws, if the call's status is an error. */
  async *responses(): AsyncGenerator<Response> {
    try {
      yield* join(this.method, this.#call.iterator({ destroyOnReturn: false }));
    } catch (error) {
      if (!this.#over) throw error;
    }
    const { code, details } = await this.#status;
    const { server } = this.channels;
    const message = `${server}: ${grpc.status[code]}: ${details}`;
    if (code === grpc.status.OK) return;
    if (this.#timedOut) throw new Dropped(server, "the wait timed out");
    if (code === grpc.status.UNAUTHENTICATED) throw new Unrecognised(message);
    throw isBreak(code, details) ? new Dropped(server, details) : new ArenaError(message);
  }

  /**
   * Resolves when the socket has the request, so that the server can work while this process is
   * busy. It never rejects: `responses` reports a failure, after any End that came before it.
   */
  async send(request: Request): Promise<void> {
    for (const bytes of split(this.method, request)) {
      if (this.#over || this.#call.writableEnded) return;
      await new Promise<void>((resolve) => {
        this.#written = resolve;
        this.#call.write(bytes, () => resolve());
      });
    }
  }

  /** Closes this side, and gives the server a while to read what was sent and close the other. */
  async close(last?: Request): Promise<void> {
    const timer = setTimeout(() => this.timeOut(), CLOSE_MS);
    this.#call.resume();
    if (last) await this.send(last);
    this.#call.end();
    await this.#status;
    clearTimeout(timer);
    this.#client.close();
  }

  /** Calls back when the server takes the call, which can be long before its first message. */
  onAccepted(listener: () => void): void {
    this.#call.once("metadata", listener);
  }

  onEnded(listener: () => void): void {
    this.#status.then(listener);
  }

  timeOut(): void {
    this.#timedOut = true;
    this.#call.cancel();
  }
}

/** grpc-js reports a stream that was reset, as by a proxy, as INTERNAL. */
function isBreak(code: grpc.status, details: string): boolean {
  if (code === grpc.status.INTERNAL) return details.includes("RST_STREAM");
  return code === grpc.status.UNAVAILABLE || code === grpc.status.CANCELLED;
}
