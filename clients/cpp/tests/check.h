// All the framework that these tests need.
#pragma once

#include <cstdlib>
#include <iostream>
#include <string>

#define CHECK(...)                                                            \
  do {                                                                        \
    if (!(__VA_ARGS__)) {                                                     \
      std::cerr << __FILE__ << ':' << __LINE__ << ": not " #__VA_ARGS__ "\n"; \
      std::exit(1);                                                           \
    }                                                                         \
  } while (false)

// The message of what `action` throws; empty if it returns.
template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}
