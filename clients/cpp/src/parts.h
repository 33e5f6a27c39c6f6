// Messages of any size, as `Part` in tensor.proto describes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "marl/v1/play.pb.h"

namespace marl {

constexpr size_t kPartBytes = 1 << 20;

// The request itself if it is small enough, and otherwise its parts.
std::vector<v1::PlayRequest> split(const v1::PlayRequest& request);

// Joins the parts that one stream delivers.
class Assembler {
 public:
  // The whole message, if `response` is one or completes one.
  std::optional<v1::PlayResponse> add(v1::PlayResponse response);

 private:
  std::string bytes_;
};

}  // namespace marl
