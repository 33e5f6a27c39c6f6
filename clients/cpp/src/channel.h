// How a server is reached: the channel's options, TLS, and why an attempt failed.
#pragma once

#include <grpcpp/channel.h>
#include <grpcpp/security/credentials.h>

#include <memory>
#include <string>

#include "marl/options.h"

namespace marl {

class Channels {
 public:
  // Throws Error if `options.tls_ca` names no file of certificates.
  explicit Channels(const Options& options);

  const std::string& server() const { return server_; }
  std::shared_ptr<grpc::Channel> open() const;
  // `detail` is gRPC's account of a call that had no connection.
  std::string why_unreachable(const std::string& detail) const;

 private:
  std::string server_;
  std::string tls_ca_;
  std::shared_ptr<grpc::ChannelCredentials> credentials_;
};

}  // namespace marl
