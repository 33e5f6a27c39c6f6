// Alpha-beta search for connect four, on bitboards.
#pragma once

#include <chrono>
#include <cstdint>

namespace connect_four {

constexpr int kRows = 6;
constexpr int kColumns = 7;

// The bit of a cell, with rows counted from the bottom. Each column has a spare bit on top, so that
// no line wraps round into the next.
constexpr uint64_t cell(int row, int column) { return uint64_t{1} << (column * (kRows + 1) + row); }

// The stones of the player who is to move, and of the other.
struct Board {
  uint64_t mine = 0;
  uint64_t theirs = 0;
};

// The best column of an unfinished game, looking `depth` moves ahead, or as far as `budget` allows.
int best_column(Board board, int depth, std::chrono::duration<double> budget);

}  // namespace connect_four
