#pragma once

#include <random>

#include "marl/agent.h"

namespace marl {

// Plays random legal moves in any env. They are uniform, except where a Box lacks a bound.
class RandomAgent : public Agent {
 public:
  explicit RandomAgent(uint64_t seed) : generator_(seed) {}

  Leaves act(const Rows& rows) override;
  State save() override;
  void load(const State& state) override;

 private:
  std::mt19937_64 generator_;
};

}  // namespace marl
