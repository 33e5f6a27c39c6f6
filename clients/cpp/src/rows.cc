#include "marl/rows.h"

namespace marl {
namespace {

template <class T>
std::vector<T> column(const v1::Rows& message, const std::string& bytes) {
  const uint32_t count = message.acts().size();
  return Tensor(dtype_of<T>(), {count}, bytes).template values<T>();
}

template <class T>
void keep(std::vector<T>& column, std::span<const size_t> rows) {
  std::vector<T> kept;
  for (size_t row : rows) kept.push_back(column.at(row));
  column = std::move(kept);
}

void keep(Leaves& leaves, std::span<const size_t> rows) {
  for (Tensor& leaf : leaves) leaf = leaf.select(rows);
}

}  // namespace

Rows::Rows(const v1::Seat& seat, const v1::Rows& message)
    : seat(seat),
      copy(column<int32_t>(message, message.copy())),
      episode(column<int64_t>(message, message.episode())),
      move(column<int32_t>(message, message.move())),
      observation(message.observation().begin(), message.observation().end()),
      reward(column<double>(message, message.reward())),
      terminated(column<bool>(message, message.terminated())),
      truncated(column<bool>(message, message.truncated())),
      voided(column<bool>(message, message.void_())),
      acts(column<bool>(message, message.acts())),
      info_json(message.info_json().begin(), message.info_json().end()),
      state(message.state().begin(), message.state().end()) {
  if (message.has_mask()) mask.emplace(message.mask());
}

const Tensor& Rows::leaf(std::string_view path) const {
  std::string known;
  for (int i = 0; i < seat.observation_leaves_size(); ++i) {
    const std::string& candidate = seat.observation_leaves(i).path();
    if (candidate == path) return observation.at(i);
    known += (i ? ", '" : "'") + candidate + "'";
  }
  throw Error("seat " + seat.name() + " observes no '" + std::string(path) + "', only " + known);
}

Rows Rows::acting() const {
  std::vector<size_t> rows;
  for (size_t row = 0; row < size(); ++row) {
    if (acts[row]) rows.push_back(row);
  }
  Rows kept = *this;
  keep(kept.copy, rows);
  keep(kept.episode, rows);
  keep(kept.move, rows);
  keep(kept.observation, rows);
  if (mask) kept.mask = mask->select(rows);
  keep(kept.reward, rows);
  keep(kept.terminated, rows);
  keep(kept.truncated, rows);
  keep(kept.voided, rows);
  keep(kept.acts, rows);
  if (!info_json.empty()) keep(kept.info_json, rows);
  keep(kept.state, rows);
  return kept;
}

}  // namespace marl
