/** Serving copies of an env as a simulator. */

import type { Awaitable } from "./agent.js";
import { Channels, DEFAULT_SERVER } from "./channel.js";
import type { AgentTimeStep, Declaration, Env, TimeStep } from "./env.js";
import { ArenaError } from "./errors.js";
import { type Answer, type Command, SIMULATE } from "./methods.js";
import { encodeSpace, toLeaves, valueAt } from "./space.js";
import { Dropped, Stream } from "./stream.js";
import { type Dtype, decodeTensor, encodeTensor, tensor } from "./tensor.js";

const CONNECT_MS = 30_000;

/**
 * All of a program, with MARL_SERVER, MARL_TICKET, MARL_TLS_CA, MARL_COPIES and MARL_KWARGS from the
 * environment. The last may replace any of `defaults` with a value of the same type.
 *
 * The exit status is 0 when the server has no more use for it, 2 for wrong usage, and otherwise 1,
 * with the reason on standard error.
 */
export async function simulate<Arguments extends object>(
  defaults: Arguments,
  createEnv: (args: Arguments) => Awaitable<Env>,
): Promise<void> {
  const { MARL_SERVER, MARL_TICKET, MARL_TLS_CA, MARL_COPIES, MARL_KWARGS } = process.env;
  const copies = Number(MARL_COPIES || 1);
  if (!MARL_TICKET) return fail(2, "set MARL_TICKET: `marl serve --env NAME=remote` shows it");
  if (!Number.isInteger(copies) || copies < 1) {
    return fail(2, `MARL_COPIES must be an integer of at least 1, not '${MARL_COPIES}'`);
  }
  try {
    const channels = new Channels(MARL_SERVER || DEFAULT_SERVER, MARL_TLS_CA);
    const create = () => createEnv(parseArguments(defaults, MARL_KWARGS || "{}"));
    await serve(channels, MARL_TICKET, copies, create);
  } catch (error) {
    if (!(error instanceof ArenaError)) throw error;
    fail(1, error.message);
  }
}

function fail(status: number, message: string): void {
  console.error(`error: ${message}`);
  process.exitCode = status;
}

/** `defaults`, with the values of the JSON object `kwargs`. It throws for any other name or type. */
export function parseArguments<Arguments extends object>(
  defaults: Arguments,
  kwargs: string,
): Arguments {
  let given: object | undefined;
  try {
    given = JSON.parse(kwargs);
  } catch {} // It is refused below.
  if (!given || typeof given !== "object" || Array.isArray(given)) {
    throw new ArenaError(`MARL_KWARGS must be a JSON object, not ${kwargs}`);
  }
  for (const [name, value] of Object.entries(given)) {
    if (Object.hasOwn(defaults, name)) {
      const type = typeof defaults[name as keyof Arguments];
      if (typeof value !== type)
        throw new ArenaError(`the argument '${name}' must be of type ${type}`);
    } else if (name !== "render_mode") {
      // The server adds that one when it wants pictures.
      const known = Object.keys(defaults).join(", ") || "none";
      throw new ArenaError(`the env has no argument '${name}'. It has ${known}`);
    }
  }
  return { ...defaults, ...given };
}

/** Builds the copies, declares them, and answers commands until the server ends the stream. */
export async function serve(
  channels: Channels,
  ticket: string,
  copies: number,
  createEnv: () => Awaitable<Env>,
): Promise<void> {
  const stream = new Stream(SIMULATE, channels, ticket);
  const timer = setTimeout(() => stream.timeOut(), CONNECT_MS);
  // The call comes first, since the server waits longer for a simulator that has connected.
  const accepted = await new Promise((resolve) => {
    stream.onAccepted(() => resolve(true));
    stream.onEnded(() => resolve(false));
  });
  clearTimeout(timer);
  try {
    const envs: Env[] = [];
    const build = async () => {
      while (envs.length < copies) envs.push(await createEnv());
      return declare(envs[0].declaration, copies);
    };
    if (accepted) await stream.send(await build().catch(failure));
    for await (const command of stream.responses()) {
      await stream.send(await answer(envs, command).catch(failure));
    }
  } catch (error) {
    if (accepted || !(error instanceof Dropped)) throw error;
    throw new ArenaError(channels.whyUnreachable(error.detail));
  } finally {
    await stream.close();
  }
}

function failure(error: unknown): Answer {
  const stack = error instanceof Error ? error.stack : undefined;
  const value = error instanceof ArenaError ? error.message : (stack ?? String(error));
  return { case: "failure", value };
}

function declare({ agents, sides, stateSpace, ...flags }: Declaration, copies: number): Answer {
  const value = {
    ...flags,
    agents: agents.map((agent) => ({
      ...agent,
      observationSpace: encodeSpace(agent.observationSpace),
      actionSpace: encodeSpace(agent.actionSpace),
    })),
    sides: sides?.map((names) => ({ names })),
    stateSpace: stateSpace && encodeSpace(stateSpace),
    copies,
    partialSteps: true,
  };
  return { case: "declaration", value };
}

async function answer(envs: Env[], command: Command): Promise<Answer> {
  const { declaration } = envs[0];
  const rows: TimeStep[] = [];
  switch (command.case) {
    case "reset":
      for (const [row, copy] of command.value.copies.entries()) {
        rows.push(await envs[copy].reset(command.value.seeds[row]));
      }
      return timeStep(declaration, rows, command.value.withState);
    case "step": {
      const batches = command.value.agents.map(({ leaves }) => leaves.map(decodeTensor));
      for (const [row, copy] of command.value.copies.entries()) {
        const actions = declaration.agents.map((agent, i) =>
          valueAt(agent.actionSpace, batches[i], row),
        );
        rows.push(await envs[copy].step(actions));
      }
      return timeStep(declaration, rows, command.value.withState);
    }
    case "render": {
      const picture = await envs[command.value.copy].render?.();
      return { case: "picture", value: picture ? encodeTensor(picture) : {} };
    }
    default:
      throw new ArenaError("the server sent a kind of command that this simulator does not know");
  }
}

function timeStep(
  { agents, stateSpace }: Declaration,
  rows: TimeStep[],
  withState: boolean,
): Answer {
  const wrong = rows.find((row) => row.agents.length !== agents.length)?.agents;
  if (wrong) {
    throw new ArenaError(
      `a time step has ${wrong.length} agents, but ${agents.length} were declared`,
    );
  }
  const states = rows.map((row) => row.state ?? []);
  const value = {
    agents: agents.map((agent, index) =>
      agentColumns(
        agent,
        rows.map((row) => row.agents[index]),
      ),
    ),
    ...endings(rows),
    state: withState && stateSpace ? toLeaves(stateSpace, states).map(encodeTensor) : [],
  };
  return { case: "timeStep", value };
}

function agentColumns(agent: Declaration["agents"][number], rows: AgentTimeStep[]) {
  const observations = rows.map((row) => row.observation);
  const names = [...new Set(rows.flatMap((row) => Object.keys(row.info ?? {})))];
  const info = (name: string) => column("float64", rows, (row) => row.info?.[name] ?? Number.NaN);
  return {
    observation: toLeaves(agent.observationSpace, observations).map(encodeTensor),
    reward: column("float64", rows, (row) => row.reward ?? 0),
    mask: agent.masked ? masks(agent.name, rows) : undefined,
    acting: column("bool", rows, (row) => row.acting ?? true),
    ...endings(rows),
    info: Object.fromEntries(names.map((name) => [name, info(name)])),
  };
}

function masks(name: string, rows: AgentTimeStep[]) {
  const given = rows.map((row) => Array.from(row.mask ?? [], Number));
  if (given.some((mask) => !mask.length || mask.length !== given[0].length)) {
    throw new ArenaError(`${name} is masked, so it needs a mask of one length in every time step`);
  }
  return encodeTensor(tensor("bool", [rows.length, given[0].length], given.flat()));
}

function endings(rows: (TimeStep | AgentTimeStep)[]) {
  return {
    terminated: column("bool", rows, (row) => row.terminated ?? false),
    truncated: column("bool", rows, (row) => row.truncated ?? false),
  };
}

function column<Row>(dtype: Dtype, rows: Row[], field: (row: Row) => boolean | number) {
  return encodeTensor(tensor(dtype, [rows.length], rows.map(field).map(Number)));
}
