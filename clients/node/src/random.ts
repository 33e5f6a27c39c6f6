/** Seeded chance, which `Math.random` does not offer, and random legal values of any space. */

import { assemble, type LeafSpace, narrow, type Space, type Value } from "./space.js";
import { type Scalar, size, tensor } from "./tensor.js";

/** Mulberry32. Its whole state is one number, to save and to assign. */
export class Random {
  constructor(public state: number) {}

  /** At least 0, and below 1. */
  uniform(): number {
    this.state = (this.state + 0x6d2b79f5) >>> 0;
    let bits = Math.imul(this.state ^ (this.state >>> 15), this.state | 1);
    bits ^= bits + Math.imul(bits ^ (bits >>> 7), bits | 61);
    return ((bits ^ (bits >>> 14)) >>> 0) / 2 ** 32;
  }

  /** An integer from 0 to `count` − 1. */
  below(count: number): number {
    return Math.floor(this.uniform() * count);
  }

  pick<T>(choices: T[]): T {
    return choices[this.below(choices.length)];
  }

  /** A value of the space that the row's mask allows. */
  sample(space: Space, mask?: Uint8Array): Value {
    return assemble(space, (leaf) => this.#leaf(leaf, mask));
  }

  #leaf(space: LeafSpace, mask?: Uint8Array): Value {
    const fill = (element: (index: number) => Scalar) => {
      const elements = Array.from({ length: size(space.shape) }, (_, index) => element(index));
      return tensor(space.dtype, space.shape, elements).data;
    };
    switch (space.kind) {
      case "box":
        return space.dtype.startsWith("float")
          ? fill((i) => this.#real(Number(space.low[i]), Number(space.high[i])))
          : fill((i) => {
              const [low, high] = [space.low[i], space.high[i]].map(BigInt);
              return this.#integer(low, high - low + 1n);
            });
      case "discrete":
        return narrow(this.#integer(space.start, space.n, mask));
      case "multiDiscrete": {
        let end = 0;
        return fill((i) => {
          const from = end;
          end += Number(space.nvec[i]);
          return this.#integer(space.start[i], space.nvec[i], mask?.subarray(from, end));
        });
      }
      case "multiBinary":
        return fill(() => this.below(2));
      case "text": {
        const characters = [...space.charset];
        const length = space.minLength + this.below(space.maxLength - space.minLength + 1);
        return Array.from({ length }, () => this.pick(characters)).join("");
      }
    }
  }

  #integer(start: Scalar, count: Scalar, mask?: Uint8Array): bigint {
    if (mask?.includes(1)) return BigInt(start) + BigInt(this.pick(legal(mask)));
    let bits = 0n; // 96 of them, so that the remainder is even enough for any 64-bit count.
    for (let word = 0; word < 3; word++) bits = (bits << 32n) | BigInt(this.below(2 ** 32));
    return BigInt(start) + (bits % BigInt(count));
  }

  /** An infinite bound is taken to lie an exponential step away. */
  #real(low: number, high: number): number {
    const step = () => -Math.log1p(-this.uniform());
    if (!Number.isFinite(low)) return (Number.isFinite(high) ? high : step()) - step();
    if (!Number.isFinite(high)) return low + step();
    const share = this.uniform(); // `high - low` could overflow.
    return Math.min(Math.max(low * (1 - share) + high * share, low), high);
  }
}

/** The positions that a mask allows. For a Discrete, position i is the action `start + i`. */
export function legal(mask: Uint8Array): number[] {
  return [...mask.keys()].filter((position) => mask[position]);
}
