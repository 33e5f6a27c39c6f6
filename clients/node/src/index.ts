export type * from "./agent.js";
export { ArenaError, WrongAction } from "./errors.js";
export { type PlayOptions, play } from "./play.js";
export { legal, Random } from "./random.js";
export type { LeafSpace, Space, Value } from "./space.js";
export { type Dtype, type Elements, type Scalar, type Tensor, tensor } from "./tensor.js";
