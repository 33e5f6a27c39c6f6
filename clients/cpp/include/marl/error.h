#pragma once

#include <stdexcept>

namespace marl {

// What this library throws.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace marl
