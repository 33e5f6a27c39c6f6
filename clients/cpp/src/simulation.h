// A simulator's side of `Simulate`.
#pragma once

#include "marl/simulator.h"
#include "stream.h"

namespace marl {

using SimulateStream = BasicStream<v1::SimulateRequest, v1::SimulateResponse>;

std::unique_ptr<SimulateStream> open_simulate_stream(const Options& options);

// `defaults`, with the values of the JSON object `kwargs`. Throws Error for any other name or type.
Arguments parse_arguments(Arguments defaults, const std::string& kwargs);

// Builds the copies, declares them, and answers commands until the server ends the stream.
void serve(SimulateStream& stream, uint32_t copies,
           const std::function<std::unique_ptr<Env>()>& make_env);

}  // namespace marl
