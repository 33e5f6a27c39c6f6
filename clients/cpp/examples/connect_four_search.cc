#include "connect_four_search.h"

#include <algorithm>
#include <bit>

namespace connect_four {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kCentreFirst[] = {3, 2, 4, 1, 5, 0, 6};
constexpr int kWin = 1000;
constexpr int kUnbounded = 2 * kWin;

constexpr uint64_t column_cells(int column) { return cell(kRows, column) - cell(0, column); }

constexpr uint64_t kBottom = (cell(0, kColumns) - 1) / (cell(0, 1) - 1);
constexpr uint64_t kCells = kBottom * column_cells(0);

// The lowest empty cell of each column.
uint64_t playable(Board board) { return ((board.mine | board.theirs) + kBottom) & kCells; }

Board after(Board board, uint64_t move) { return {board.theirs, board.mine | move}; }

// The empty cells that would give `stones` four in a line.
uint64_t threats(uint64_t stones, uint64_t others) {
  uint64_t cells = 0;
  for (int step : {1, kRows, kRows + 1, kRows + 2}) {
    const uint64_t two_before = stones << step & stones << 2 * step;
    const uint64_t two_after = stones >> step & stones >> 2 * step;
    cells |= two_before & (stones << 3 * step | stones >> step);
    cells |= two_after & (stones >> 3 * step | stones << step);
  }
  return cells & kCells & ~(stones | others);
}

int promise(uint64_t stones, uint64_t others) {
  return 4 * std::popcount(threats(stones, others)) + std::popcount(stones & column_cells(3));
}

// Negamax: the value for the player to move, in which a sooner win is worth more.
int value(Board board, int depth, int alpha, int beta) {
  const uint64_t moves = playable(board);
  if (!moves) return 0;
  if (moves & threats(board.mine, board.theirs)) return kWin + depth;
  if (depth == 0) return promise(board.mine, board.theirs) - promise(board.theirs, board.mine);
  for (int column : kCentreFirst) {
    if (const uint64_t move = moves & column_cells(column)) {
      alpha = std::max(alpha, -value(after(board, move), depth - 1, -beta, -alpha));
      if (alpha >= beta) break;
    }
  }
  return alpha;
}

int best_at(Board board, int depth) {
  int best = 0, alpha = -kUnbounded;
  for (int column : kCentreFirst) {
    const uint64_t move = playable(board) & column_cells(column);
    if (!move) continue;
    if (move & threats(board.mine, board.theirs)) return column;
    const int score = -value(after(board, move), depth - 1, -kUnbounded, -alpha);
    if (score > alpha) {
      alpha = score;
      best = column;
    }
  }
  return best;
}

}  // namespace

int best_column(Board board, int depth, std::chrono::duration<double> budget) {
  const auto began = Clock::now();
  int best = best_at(board, 1);
  // Looking one move further takes up to kColumns times as long.
  for (int ahead = 2; ahead <= depth && (Clock::now() - began) * (1 + kColumns) < budget; ++ahead) {
    best = best_at(board, ahead);
  }
  return best;
}

}  // namespace connect_four
