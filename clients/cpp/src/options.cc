#include "marl/options.h"

#include <cstdlib>

namespace marl {

Options Options::from_environment() {
  const auto read = [](const char* variable, std::string& field) {
    if (const char* value = std::getenv(variable); value && *value) field = value;
  };
  Options options;
  read("MARL_SERVER", options.server);
  read("MARL_TICKET", options.ticket);
  read("MARL_TOKEN", options.token);
  read("MARL_TLS_CA", options.tls_ca);
  return options;
}

}  // namespace marl
