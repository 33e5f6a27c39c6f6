export type * from "./agent.js";
export type * from "./env.js";
export { ArenaError, WrongAction } from "./errors.js";
export { type PlayOptions, play } from "./play.js";
export { legal, Random } from "./random.js";
export { simulate } from "./simulator.js";
export {
  box,
  discrete,
  type LeafSpace,
  type Space,
  toLeaves,
  type Value,
  valueAt,
} from "./space.js";
export { type Dtype, type Elements, type Scalar, type Tensor, tensor } from "./tensor.js";
