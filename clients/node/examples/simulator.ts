/** Nim with one heap: two players in turn take 1, 2 or 3 stones, and who takes the last wins. */

import {
  ArenaError,
  discrete,
  type Env,
  Random,
  simulate,
  type Tensor,
  type TimeStep,
  type Value,
} from "../src/index.js";

const PLAYERS = ["first", "second"];
const TAKES = [1, 2, 3];
const STONE_PIXELS = 16;

class Nim implements Env {
  readonly declaration;
  #heap = 0;
  #mover = 0;

  /** The heap begins with from half of `stones` to all of them. */
  constructor(readonly stones: number) {
    if (!Number.isInteger(stones) || stones < 2)
      throw new ArenaError("stones must be an integer of at least 2");
    const spaces = { observationSpace: discrete(stones + 1), actionSpace: discrete(TAKES.length) };
    this.declaration = {
      agents: PLAYERS.map((name) => ({ name, ...spaces, masked: true })),
      sides: PLAYERS.map((name) => [name]),
      turnBased: true,
      hasTimeLimit: true,
      perfectInformation: true,
      renderFps: 2,
    };
  }

  reset(seed: number): TimeStep {
    this.#heap = this.stones - new Random(seed).below(Math.floor(this.stones / 2) + 1);
    this.#mover = 0;
    return this.#show();
  }

  step(actions: Value[]): TimeStep {
    this.#heap -= TAKES[Number(actions[this.#mover])];
    this.#mover = 1 - this.#mover;
    return this.#show();
  }

  /** The heap, as a row of squares in the colour of the player to move. */
  render(): Tensor {
    const width = this.stones * STONE_PIXELS;
    const data = new Uint8Array(STONE_PIXELS * width * 3);
    for (let pixel = 0; pixel < STONE_PIXELS * width; pixel++) {
      const x = (pixel % width) / STONE_PIXELS;
      if (x < this.#heap && x % 1 < 0.8) data[3 * pixel + 2 * this.#mover] = 255;
    }
    return { dtype: "uint8", shape: [STONE_PIXELS, width, 3], data };
  }

  #show(): TimeStep {
    const terminated = this.#heap === 0;
    const mask = TAKES.map((take) => take <= this.#heap);
    const agents = PLAYERS.map((_, player) => {
      const acting = player === this.#mover;
      const outcome = acting ? -1 : 1; // The player to move has found the heap empty.
      return { observation: this.#heap, mask, acting, reward: terminated ? outcome : 0 };
    });
    return { agents, terminated };
  }
}

await simulate({ stones: 20 }, ({ stones }) => new Nim(stones));
