#include <string_view>

#include "check.h"
#include "connect_four_search.h"

namespace {

// The search's move after the columns `moves` have been played.
int reply(std::string_view moves, std::chrono::hours budget = std::chrono::hours(1)) {
  connect_four::Board board;
  int heights[connect_four::kColumns] = {};
  for (char digit : moves) {
    const int column = digit - '0';
    board = {board.theirs, board.mine | connect_four::cell(heights[column]++, column)};
  }
  return connect_four::best_column(board, 6, budget);
}

void it_wins_rather_than_blocks() { CHECK(reply("606060") == 6); }

void it_blocks_both_diagonals() {
  CHECK(reply("233454455") == 5);
  CHECK(reply("433212211") == 1);
}

void it_makes_a_threat_with_two_ends() { CHECK(reply("4050") == 3); }

void it_blocks_even_with_no_time() { CHECK(reply("06050", std::chrono::hours(0)) == 0); }

}  // namespace

int main() {
  it_wins_rather_than_blocks();
  it_blocks_both_diagonals();
  it_makes_a_threat_with_two_ends();
  it_blocks_even_with_no_time();
}
