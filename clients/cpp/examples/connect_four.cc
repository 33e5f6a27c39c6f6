// Plays classic/connect_four-v3 by search.
#include "connect_four_search.h"
#include "marl/play.h"

namespace connect_four {
namespace {

constexpr int kDepth = 10;
constexpr double kUnclockedSeconds = 10;

// An observation is [row from the top, column, 2]: the seat's own stones, then its opponent's.
Board read_board(const marl::Tensor& observation) {
  if (observation.shape() != marl::Shape{kRows, kColumns, 2}) {
    throw marl::Error("this bot plays only classic/connect_four-v3");
  }
  const auto stones = observation.values<bool>();
  auto stone = stones.begin();
  Board board;
  for (int row = kRows - 1; row >= 0; --row) {
    for (int column = 0; column < kColumns; ++column) {
      if (*stone++) board.mine |= cell(row, column);
      if (*stone++) board.theirs |= cell(row, column);
    }
  }
  return board;
}

class Searcher : public marl::Agent {
 public:
  // Half of the move's time is left for the network and a busy machine.
  explicit Searcher(const marl::v1::Start& start)
      : budget_(start.has_clock() ? start.clock().move_seconds() / 2 : kUnclockedSeconds) {}

  marl::Leaves act(const marl::Rows& rows) override {
    std::vector<int> columns;
    for (size_t row = 0; row < rows.size(); ++row) {
      columns.push_back(best_column(read_board(rows.leaf("/observation")[row]), kDepth, budget_));
    }
    return {marl::Tensor(columns)};
  }

 private:
  std::chrono::duration<double> budget_;
};

}  // namespace
}  // namespace connect_four

int main(int argc, char** argv) {
  return marl::run(argc, argv, [](const marl::v1::Start& start) {
    return std::make_unique<connect_four::Searcher>(start);
  });
}
