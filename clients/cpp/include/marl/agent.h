// What plays.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "marl/rows.h"

namespace marl {

// Named bytes. `Saved` in play.proto has the rule for names.
using State = std::map<std::string, std::string>;

// Plays all of one player's seats in one match.
class Agent {
 public:
  virtual ~Agent() = default;

  // Sees each of a seat's rows once, final ones too, before `act` does.
  virtual void observe(const Rows&) {}

  // Chooses an action for each row, in any numeric dtype. It is given only rows that need one.
  virtual Leaves act(const Rows& rows) = 0;

  // What a training match's snapshot keeps, and gives back when it is restored.
  virtual State save() { return {}; }
  virtual void load(const State&) {}
};

// Builds the agent for a match. The Start outlives the agent.
using AgentFactory = std::function<std::unique_ptr<Agent>(const v1::Start&)>;

}  // namespace marl
