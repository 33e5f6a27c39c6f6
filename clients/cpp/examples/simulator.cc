// Two agents on a grid must meet. Each sees where the other is, and each step costs both 1.
#include "marl/simulator.h"

#include <algorithm>
#include <array>
#include <random>

class Rendezvous : public marl::Env {
 public:
  explicit Rendezvous(int size) : size_(size) {
    if (size < 2 || size > 64) throw marl::Error("size must be from 2 to 64");
  }

  marl::v1::Declaration declare() const override {
    marl::v1::Declaration declaration;
    auto& side = *declaration.add_sides();
    for (const char* name : {"red", "blue"}) {
      auto& agent = *declaration.add_agents();
      agent.set_name(name);
      *agent.mutable_observation_space() = marl::box(-1, 1, {2});
      *agent.mutable_action_space() = marl::discrete(std::size(kMoves));
      side.add_names(name);
    }
    declaration.set_has_time_limit(true);
    declaration.set_render_fps(4);
    return declaration;
  }

  marl::TimeStep reset(uint32_t seed) override {
    std::mt19937 random(seed);
    do {
      for (Cell& cell : cells_) cell = {int(random() % size_), int(random() % size_)};
    } while (have_met());
    steps_ = 0;
    return show(0);
  }

  marl::TimeStep step(const std::vector<marl::Leaves>& actions) override {
    for (int agent = 0; agent < 2 && !have_met(); ++agent) {  // So they cannot pass each other.
      const auto [dx, dy] = kMoves[actions[agent][0].values<int>()[0]];
      auto& [x, y] = cells_[agent];
      x = std::clamp(x + dx, 0, size_ - 1);
      y = std::clamp(y + dy, 0, size_ - 1);
    }
    ++steps_;
    return show(-1);
  }

  std::optional<marl::Tensor> render() const override {
    const uint32_t width = size_ * kCellPixels;
    std::vector<uint8_t> pixels;
    for (uint32_t i = 0; i < width * width; ++i) {
      const Cell cell = {int(i % width / kCellPixels), int(i / width / kCellPixels)};
      for (bool lit : {cell == cells_[0], false, cell == cells_[1]}) pixels.push_back(255 * lit);
    }
    return marl::Tensor({width, width, 3}, pixels);
  }

 private:
  using Cell = std::array<int, 2>;
  static constexpr Cell kMoves[] = {{0, -1}, {1, 0}, {0, 1}, {-1, 0}};
  static constexpr int kCellPixels = 16;

  bool have_met() const { return cells_[0] == cells_[1]; }

  marl::TimeStep show(double reward) const {
    const float dx = float(cells_[1][0] - cells_[0][0]) / size_;
    const float dy = float(cells_[1][1] - cells_[0][1]) / size_;
    return {.agents = {{.observation = {marl::Tensor(std::vector{dx, dy})}, .reward = reward},
                       {.observation = {marl::Tensor(std::vector{-dx, -dy})}, .reward = reward}},
            .terminated = have_met(),
            .truncated = !have_met() && steps_ == 3 * size_};
  }

  int size_;
  int steps_ = 0;
  std::array<Cell, 2> cells_ = {};
};

int main() {
  return marl::simulate({{"size", 7}}, [](const marl::Arguments& arguments) {
    return std::make_unique<Rendezvous>(std::get<int>(arguments.at("size")));
  });
}
