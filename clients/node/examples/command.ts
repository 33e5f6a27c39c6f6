/** The command line that the examples share. */

import { parseArgs } from "node:util";
import { type Agent, ArenaError, type Awaitable, play, type Setup } from "../src/index.js";

type Settings = Record<string, string | number>;

/** Plays with the seats that the flags or the environment name. Each setting is a flag too. */
export async function main<S extends Settings>(
  defaults: S,
  createAgent: (setup: Setup, settings: S) => Awaitable<Agent>,
): Promise<void> {
  const { settings, ...where } = parse(defaults);
  const interrupt = new AbortController();
  process.once("SIGINT", () => interrupt.abort(new ArenaError("interrupted")));
  try {
    const options = { ...where, signal: interrupt.signal };
    const { reason, detail } = await play((setup) => createAgent(setup, settings), options);
    if (reason !== "finished") fail(1, `the match ended early: ${detail}`);
  } catch (error) {
    if (!(error instanceof ArenaError)) throw error;
    fail(interrupt.signal.aborted ? 130 : 1, error.message);
  }
}

function parse<S extends Settings>(defaults: S) {
  const text = { type: "string" } as const;
  const own = Object.fromEntries(Object.keys(defaults).map((name) => [name, text]));
  const seat = { ...text, multiple: true } as const;
  const options = { ...own, server: text, "tls-ca": text, match: text, seat };
  try {
    const { server, "tls-ca": tlsCa, match, seat: seats, ...given } = parseArgs({ options }).values;
    const settings: Settings = { ...defaults };
    for (const [name, value] of Object.entries(given as Record<string, string>)) {
      settings[name] = typeof defaults[name] === "number" ? toNumber(name, value) : value;
    }
    return { server, tlsCa, match, seats, settings: settings as S };
  } catch (error) {
    const flags = Object.keys(options).map((name) => `--${name}`);
    return fail(2, `${(error as Error).message}\nThe flags are ${flags.join(", ")}`);
  }
}

function toNumber(flag: string, text: string): number {
  if (text.trim() && Number.isFinite(Number(text)) && Number(text) >= 0) return Number(text);
  throw new ArenaError(`--${flag} takes a number that is at least 0, not '${text}'`);
}

function fail(status: number, message: string): never {
  console.error(`error: ${message}`);
  process.exit(status);
}
