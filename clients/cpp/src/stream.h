// One call of `Play` or `Simulate`, behind an interface so that tests need no socket.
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

// The server has ended the stream with OK.
struct Closed : Dropped {
  using Dropped::Dropped;
};

// The server does not know the secret.
struct Unrecognised : Error {
  using Error::Error;
};

// Carries whole messages. Destroying it closes it, once the server has read what was sent.
template <class Request, class Response>
class BasicStream {
 public:
  virtual ~BasicStream() = default;
  // A failure is left for `receive`, which first delivers what the server had sent, such as an End.
  virtual void send(const Request& request) = 0;
  // Throws Dropped, or Error if the server has refused the caller.
  virtual Response receive() = 0;
  // Whether it had a connection to the server when it was opened.
  virtual bool connected() const = 0;
};

using Stream = BasicStream<v1::PlayRequest, v1::PlayResponse>;

// Takes the secret: a ticket, a token or nothing.
using OpenStream = std::function<std::unique_ptr<Stream>(const std::string&)>;

OpenStream grpc_streams(const Options& options);

// `play`, over streams of any kind.
v1::End play(const Options& options, const AgentFactory& make_agent, const OpenStream& open);

}  // namespace marl
