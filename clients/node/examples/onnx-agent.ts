/** Plays a model from `marl export`, in the env that it is for: `--model policy.onnx`. */

import { readFile } from "node:fs/promises";
import { env, InferenceSession, Tensor } from "onnxruntime-web";
import {
  type Agent,
  ArenaError,
  type Elements,
  type Row,
  type Seat,
  toLeaves,
  type Value,
  valueAt,
} from "../src/index.js";
import { main } from "./command.js";

env.wasm.numThreads = 1; // Other players share the cores.

class OnnxAgent implements Agent {
  /** The latest state of each seat in each copy. */
  readonly #states = new Map<string, Float32Array>();
  readonly #stateSize: number;

  constructor(private readonly session: InferenceSession) {
    const state = session.inputMetadata.find(({ name }) => name === "state");
    this.#stateSize = state?.isTensor ? Number(state.shape[1]) : 0;
  }

  async act(rows: Row[], seat: Seat): Promise<Value[]> {
    const [size, keys] = [this.#stateSize, rows.map(({ copy }) => `${seat.name} ${copy}`)];
    const inputs = observations(rows, seat);
    if (this.session.inputNames.includes("mask")) {
      const masks = Uint8Array.from(rows.flatMap(({ mask }) => [...(mask ?? [])]));
      inputs.mask = new Tensor("bool", masks, [rows.length, masks.length / rows.length]);
    }
    if (size) {
      const states = new Float32Array(rows.length * size); // Zeros begin an episode.
      for (const [index, key] of keys.entries()) {
        if (rows[index].move) states.set(this.#states.get(key) ?? [], index * size);
      }
      inputs.state = new Tensor("float32", states, [rows.length, size]);
    }

    const { action, next_state: next } = await this.session.run(inputs).catch(refuse);
    for (const [index, key] of size ? keys.entries() : []) {
      this.#states.set(key, (next.data as Float32Array).slice(index * size, (index + 1) * size));
    }
    const actions = {
      dtype: "float64" as const,
      shape: [...action.dims],
      data: action.data as Elements,
    };
    return rows.map((_, index) => valueAt(seat.actionSpace, [actions], index));
  }
}

/** An input for each leaf but a mask. If there is only one, its name has no path. */
function observations(rows: Row[], seat: Seat): Record<string, Tensor> {
  const values = rows.map((row) => row.observation);
  const leaves = toLeaves(seat.observationSpace, values)
    .map((leaf, index) => ({ ...leaf, path: seat.observationPaths[index] }))
    .filter(({ path }) => !path.endsWith("/action_mask"));
  return Object.fromEntries(
    leaves.map(({ path, dtype, data, shape }) => [
      leaves.length > 1 ? `observation${path}` : "observation",
      new Tensor(dtype, data as never, shape),
    ]),
  );
}

function refuse(error: Error): never {
  throw new ArenaError(`the model cannot play: ${error.message}`);
}

await main({ model: "policy.onnx" }, async (_, { model }) => {
  const session = readFile(model).then((bytes) => InferenceSession.create(bytes));
  return new OnnxAgent(await session.catch(refuse));
});
