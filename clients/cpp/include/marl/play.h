// The play loop.
#pragma once

#include "marl/agent.h"
#include "marl/options.h"

namespace marl {

// Plays a match, or all of a tournament's with a new agent for each, and returns the last End. It
// rejoins if the connection breaks.
//
// Throws Error if the server refuses the player, rejects an action or stays out of reach. If the
// agent throws, the player leaves with that as its reason, and the exception goes on.
v1::End play(const Options& options, const AgentFactory& make_agent);

// All of a `main` for `PROGRAM [MATCH [SEAT]...]`, with the other options from the environment.
// Returns 0 if play finished, 2 for wrong usage, and otherwise 1, with the reason on stderr.
int run(int argc, char** argv, const AgentFactory& make_agent);

}  // namespace marl
