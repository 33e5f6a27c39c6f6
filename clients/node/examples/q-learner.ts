/** Runs the Q-learner. Each of its settings is a flag: `--n-step 1 --weights q.json`. */

import { main } from "./command.js";
import { DEFAULTS, QLearner } from "./q-table.js";

await main(DEFAULTS, (setup, settings) => new QLearner(setup, settings));
