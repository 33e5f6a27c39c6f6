// Where to play, and as whom.
#pragma once

#include <string>
#include <vector>

namespace marl {

struct Options {
  // Reads MARL_SERVER, MARL_TICKET, MARL_TOKEN and MARL_TLS_CA.
  static Options from_environment();

  std::string server = "127.0.0.1:50051";
  // Names a player whose seats are reserved. It is ignored if `match` is given.
  std::string ticket;
  // The operator may name a match instead, and seats or globs; none means all that are free.
  std::string match;
  std::vector<std::string> seats;
  // The operator's token, if the server has one.
  std::string token;
  // Shown with the match, as the player's agent.
  std::string name = "cpp";
  // A PEM file that must vouch for the server. Without one there is no TLS.
  std::string tls_ca;
};

}  // namespace marl
