// Plays random legal moves in any env.
#include "marl/random_agent.h"

#include "marl/play.h"

int main(int argc, char** argv) {
  return marl::run(argc, argv, [](const marl::v1::Start& start) {
    return std::make_unique<marl::RandomAgent>(start.seed());
  });
}
