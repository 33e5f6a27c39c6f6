// One call of `Play`, behind an interface so that the play loop is tested without a socket.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "marl/agent.h"
#include "marl/options.h"

namespace marl {

// The stream broke, and a new one may do better.
struct Dropped : Error {
  using Error::Error;
};

// The server does not know the secret.
struct Unrecognised : Error {
  using Error::Error;
};

// Carries whole messages. Destroying it closes it, once the server has read what was sent.
class Stream {
 public:
  virtual ~Stream() = default;
  // A failure is left for `receive`, which first delivers what the server had sent, such as an End.
  virtual void send(const v1::PlayRequest& request) = 0;
  // Throws Dropped, or Error if the server has refused the player.
  virtual v1::PlayResponse receive() = 0;
  // Whether it had a connection to the server when it was opened.
  virtual bool connected() const = 0;
};

// Takes the secret: a ticket, a token or nothing.
using OpenStream = std::function<std::unique_ptr<Stream>(const std::string&)>;

OpenStream grpc_streams(const Options& options);

// `play`, over streams of any kind.
v1::End play(const Options& options, const AgentFactory& make_agent, const OpenStream& open);

}  // namespace marl
