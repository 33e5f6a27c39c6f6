/** The play loop: joining, one match after another, leaving and rejoining. */

import { setTimeout as sleep } from "node:timers/promises";
import type { CreateAgent, Ending } from "./agent.js";
import { Channels, DEFAULT_SERVER } from "./channel.js";
import { ArenaError, WrongAction } from "./errors.js";
import type { End, Start } from "./gen/marl/v1/play_pb.js";
import { decodeEnd } from "./messages.js";
import { PLAY, type Request, type Response } from "./methods.js";
import { Player } from "./player.js";
import { Dropped, Stream, Unrecognised } from "./stream.js";

/** How long it tries to reach the server, where no grace is known or a clock has shortened it. */
const PATIENCE_SECONDS = 30;
const FIRST_PAUSE_MS = 20;
const LONGEST_PAUSE_MS = 500;
const LONGEST_TIMER_MS = 2 ** 31 - 1;

export interface PlayOptions {
  /** HOST:PORT. By default MARL_SERVER, or else 127.0.0.1:50051. */
  server?: string;
  /** Names the seats to take, unless `match` does. By default MARL_TICKET. */
  ticket?: string;
  match?: string;
  /** Names or globs in `match`. By default every seat that is free. */
  seats?: string[];
  /** The operator's token, for naming a match. By default MARL_TOKEN. */
  token?: string;
  /** A PEM file that must vouch for the server, over TLS. By default MARL_TLS_CA, or no TLS. */
  tlsCa?: string;
  /** Aborting it gives up the seats, and `play` rejects with its reason. */
  signal?: AbortSignal;
}

/**
 * Plays a match, or all of a tournament's, and resolves to how that ended. It rejoins if the
 * connection drops. If the agent throws, it leaves the match and rejects with that error.
 */
export async function play(createAgent: CreateAgent, options: PlayOptions = {}): Promise<Ending> {
  const { env } = process;
  const { match, seats, signal, ticket = env.MARL_TICKET, token = env.MARL_TOKEN } = options;
  const server = options.server || env.MARL_SERVER || DEFAULT_SERVER;
  if (!match && !ticket) throw new ArenaError("no seats to take: set MARL_TICKET, or name a match");
  if (!match && seats?.length) throw new ArenaError("seats need a match: a ticket names its own");

  const channels = new Channels(server, options.tlsCa || env.MARL_TLS_CA);
  const session = new Session(channels, createAgent, signal);
  return match ? session.play(token, { match, seats }) : session.play(ticket);
}

/** What outlasts a stream. */
class Session {
  #player?: Player;
  /** From the latest Start. */
  #ticket?: string;
  #graceSeconds = PATIENCE_SECONDS;
  #everAccepted = false;
  #hasPlayed = false;
  /** Set from a drop until the server accepts another stream. */
  #outage?: { deadline: number; pause: number };

  constructor(
    private readonly channels: Channels,
    private readonly createAgent: CreateAgent,
    private readonly signal?: AbortSignal,
  ) {}

  async play(secret?: string, join?: { match: string; seats?: string[] }): Promise<Ending> {
    for (;;) {
      this.signal?.throwIfAborted();
      const ticket = this.#ticket;
      try {
        const stream = new Stream(PLAY, this.channels, ticket ?? secret);
        const value = ticket ? {} : (join ?? {});
        return await this.#run(stream, { case: "join", value });
      } catch (error) {
        if (error instanceof Dropped) {
          if (!this.#everAccepted) throw new ArenaError(this.channels.whyUnreachable(error.detail));
          await this.#pause(error);
        } else if (error instanceof Unrecognised && join && ticket && !this.#hasPlayed) {
          this.#ticket = undefined; // The match had not begun, so the seats are free.
        } else {
          throw error;
        }
      }
    }
  }

  /** Waits longer each time, and throws once the grace would run out. */
  async #pause(cause: Dropped): Promise<void> {
    const now = performance.now();
    this.#outage ??= { deadline: now + 1000 * this.#graceSeconds, pause: FIRST_PAUSE_MS };
    const { deadline, pause } = this.#outage;
    if (now + pause >= deadline) {
      throw new ArenaError(`could not rejoin in ${this.#graceSeconds} s: ${cause.message}`);
    }
    this.#outage.pause = Math.min(2 * pause, LONGEST_PAUSE_MS);
    await sleep(pause);
  }

  async #run(stream: Stream<Request, Response>, join: Request): Promise<Ending> {
    // With a cable out or a frozen server, connecting would hang.
    const left = this.#outage ? this.#outage.deadline - performance.now() : 1000 * PATIENCE_SECONDS;
    const timer = setTimeout(() => stream.timeOut(), Math.min(left, LONGEST_TIMER_MS));
    stream.onAccepted(() => {
      clearTimeout(timer);
      this.#everAccepted = true;
      this.#outage = undefined;
    });
    const interrupt = () => stream.close(leave(this.signal?.reason));
    this.signal?.addEventListener("abort", interrupt);
    let farewell: Request | undefined;
    try {
      await stream.send(join);
      for await (const response of stream.responses()) {
        this.signal?.throwIfAborted();
        if (response.case === "end" && !response.value.more) return this.#ending(response.value);
        await this.#answer(response, stream);
      }
      throw new Dropped(this.channels.server, "it closed the stream");
    } catch (error) {
      farewell = leave(error);
      this.signal?.throwIfAborted();
      throw error;
    } finally {
      clearTimeout(timer);
      this.signal?.removeEventListener("abort", interrupt);
      await stream.close(farewell);
    }
  }

  async #answer(response: Response, stream: Stream<Request, Response>): Promise<void> {
    switch (response.case) {
      case "start":
        this.#ticket = response.value.ticket;
        this.#graceSeconds = secondsToRejoin(response.value);
        if (this.#player?.setup.match !== response.value.match) {
          this.#player = await Player.start(response.value, this.createAgent);
        }
        return stream.send(this.#seated().ready());
      case "turn":
        this.#hasPlayed = true;
        await stream.send(await this.#seated().act(response.value));
        return this.#seated().learn();
      case "save":
        return stream.send(await this.#seated().save(response.value));
      case "rejected":
        throw new WrongAction(response.value.reason);
      case "end":
        this.#player = undefined;
    }
  }

  #ending(end: End): Ending {
    if (end.beforeJoin && !this.#hasPlayed) {
      throw new ArenaError(`the ticket's tournament has already ended: ${end.detail}`);
    }
    return decodeEnd(end);
  }

  #seated(): Player {
    if (!this.#player) throw new ArenaError("the server skipped a match's Start");
    return this.#player;
  }
}

/** A clock shortens the grace, but its tournament outlives even the server. */
function secondsToRejoin({ graceSeconds, clock }: Start): number {
  return Math.max(graceSeconds, clock ? PATIENCE_SECONDS : 0);
}

function leave(error: unknown): Request {
  const reason = error instanceof Error ? error.message : String(error);
  return { case: "leave", value: { reason, wrongAction: error instanceof WrongAction } };
}
