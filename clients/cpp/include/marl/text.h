// A Text space's leaves hold code points, and its charset is UTF-8.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace marl {

// The string in one row of a Text leaf, which ends at the first zero.
std::string to_utf8(std::span<const uint32_t> points);

// `text` must be valid UTF-8, as every string in a message is.
std::vector<uint32_t> code_points(std::string_view text);

}  // namespace marl
