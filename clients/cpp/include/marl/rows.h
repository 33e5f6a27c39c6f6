// What a seat is shown in a turn.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "marl/tensor.h"
#include "marl/v1/play.pb.h"

namespace marl {

// Values of a space: one tensor for each leaf, in depth-first order, with a first dimension of
// rows.
using Leaves = std::vector<Tensor>;

// One seat's rows, as columns. `Rows` in play.proto says what each means.
struct Rows {
  // `seat` must outlive the rows.
  Rows(const v1::Seat& seat, const v1::Rows& message);

  size_t size() const { return acts.size(); }

  // The observation's leaf at a JSON Pointer, such as "/board"; "" if the space does not nest.
  const Tensor& leaf(std::string_view path = "") const;

  // The rows that need an action.
  Rows acting() const;

  const v1::Seat& seat;
  std::vector<int32_t> copy;
  std::vector<int64_t> episode;
  std::vector<int32_t> move;
  Leaves observation;
  std::optional<Tensor> mask;
  std::vector<double> reward;
  std::vector<bool> terminated;
  std::vector<bool> truncated;
  std::vector<bool> voided;
  std::vector<bool> acts;
  // These two are empty unless the match grants them.
  std::vector<std::string> info_json;
  Leaves state;
};

}  // namespace marl
