// An env of your own, served as a simulator. simulator.proto says what each field means.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "marl/rows.h"
#include "marl/v1/simulator.pb.h"

namespace marl {

// What one copy shows after a reset or a step. Its tensors have no dimension of rows.
struct TimeStep {
  struct Agent {
    Leaves observation;
    double reward = 0;
    // The legal actions, if the agent is declared `masked`.
    std::vector<bool> mask = {};
    // Whether it must act next, if its episode goes on.
    bool acting = true;
    // The episode ends for this agent alone.
    bool terminated = false;
    bool truncated = false;
    // An episode's last numbers are logged.
    std::map<std::string, double> info = {};
  };

  // In the order of the declaration.
  std::vector<Agent> agents;
  // The episode ends for all agents.
  bool terminated = false;
  bool truncated = false;
  // If a `state_space` is declared.
  Leaves state = {};
};

// One copy of an env. An exception voids the episodes of all copies, which are then reset.
class Env {
 public:
  virtual ~Env() = default;

  // The library fills in `copies` and `partial_steps`.
  virtual v1::Declaration declare() const = 0;

  // Begins an episode, which the seed and the actions must decide.
  virtual TimeStep reset(uint32_t seed) = 0;

  // Takes each agent's action. Ignore those of the agents that were not to act.
  virtual TimeStep step(const std::vector<Leaves>& actions) = 0;

  // A picture, as uint8 [height, width, 3], if it can draw.
  virtual std::optional<Tensor> render() const { return std::nullopt; }
};

v1::Space box(float low, float high, const Shape& shape);
v1::Space discrete(int64_t n);

using Arguments = std::map<std::string, std::variant<bool, int, double, std::string>>;

// Builds one copy.
using EnvFactory = std::function<std::unique_ptr<Env>(const Arguments&)>;

// All of a `main`, with MARL_SERVER, MARL_TICKET, MARL_TLS_CA, MARL_COPIES and MARL_KWARGS from the
// environment. The last may replace any of `defaults` with a value of the same type.
//
// Returns 0 when the server has no more use for it, 2 for wrong usage, and otherwise 1, with the
// reason on stderr.
int simulate(const Arguments& defaults, const EnvFactory& make_env);

}  // namespace marl
