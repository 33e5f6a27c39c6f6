/** Plays random legal moves in any env. */

import { Random } from "../src/index.js";
import { main } from "./command.js";

await main({}, ({ seed }) => {
  const random = new Random(seed);
  return { act: (rows, seat) => rows.map((row) => random.sample(seat.actionSpace, row.mask)) };
});
