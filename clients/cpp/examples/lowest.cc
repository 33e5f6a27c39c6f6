#include <algorithm>

#include "marl/play.h"

// Takes the lowest legal action of a masked Discrete space that starts at 0.
struct Lowest : marl::Agent {
  marl::Leaves act(const marl::Rows& rows) override {
    std::vector<int> actions;
    for (size_t row = 0; row < rows.size(); ++row) {
      const auto legal = rows.mask.value()[row].values<bool>();
      actions.push_back(std::find(legal.begin(), legal.end(), true) - legal.begin());
    }
    return {marl::Tensor(actions)};
  }
};

int main(int argc, char** argv) {
  return marl::run(argc, argv, [](const marl::v1::Start&) { return std::make_unique<Lowest>(); });
}
