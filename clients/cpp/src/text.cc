#include "marl/text.h"

#include <bit>

namespace marl {

std::string to_utf8(std::span<const uint32_t> points) {
  constexpr uint8_t kLeads[] = {0x00, 0xc0, 0xe0, 0xf0};
  std::string text;
  for (uint32_t point : points) {
    if (point == 0) break;
    int following = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    text += static_cast<char>(kLeads[following] | point >> 6 * following);
    while (following--) text += static_cast<char>(0x80 | (point >> 6 * following & 0x3f));
  }
  return text;
}

std::vector<uint32_t> code_points(std::string_view text) {
  std::vector<uint32_t> points;
  for (uint8_t byte : text) {
    const int ones = std::countl_one(byte);
    if (ones == 1 && !points.empty()) {
      points.back() = points.back() << 6 | (byte & 0x3f);
    } else {
      points.push_back(byte & (0x7f >> ones));
    }
  }
  return points;
}

}  // namespace marl
