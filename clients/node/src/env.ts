/** What an env is. proto/marl/v1/simulator.proto explains each field. */

import type { Awaitable } from "./agent.js";
import type { Space, Value } from "./space.js";
import type { Tensor } from "./tensor.js";

/** One copy of an env. An exception voids the episodes of all copies, which are then reset. */
export interface Env {
  declaration: Declaration;
  /** Begins an episode, which the seed and the actions must decide. */
  reset(seed: number): Awaitable<TimeStep>;
  /** Takes each agent's action. Ignore those of the agents that were not to act. */
  step(actions: Value[]): Awaitable<TimeStep>;
  /** A picture, as uint8 [height, width, 3]. */
  render?(): Awaitable<Tensor>;
}

export interface Declaration {
  agents: { name: string; observationSpace: Space; actionSpace: Space; masked?: boolean }[];
  /** The agents that win together. By default each is a side. */
  sides?: string[][];
  stateSpace?: Space;
  turnBased?: boolean;
  hasTimeLimit?: boolean;
  perfectInformation?: boolean;
  advisoryMask?: boolean;
  renderFps?: number;
}

/** What one copy shows after a reset or a step. */
export interface TimeStep {
  /** In the order of the declaration. */
  agents: AgentTimeStep[];
  /** The episode ends for all agents. */
  terminated?: boolean;
  truncated?: boolean;
  /** If a `stateSpace` is declared. */
  state?: Value;
}

export interface AgentTimeStep {
  observation: Value;
  /** By default 0. */
  reward?: number;
  /** The legal actions, if the agent is declared `masked`. */
  mask?: ArrayLike<boolean | number>;
  /** Whether it must act next, if its episode goes on. By default it must. */
  acting?: boolean;
  /** The episode ends for this agent alone. */
  terminated?: boolean;
  truncated?: boolean;
  /** An episode's last numbers are logged. */
  info?: Record<string, number>;
}
