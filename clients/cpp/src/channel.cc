#include "channel.h"

#include <grpcpp/create_channel.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "marl/error.h"

namespace marl {
namespace {

constexpr int kPingEveryMs = 10'000;
constexpr int kPingTimeoutMs = 20'000;

bool is_loopback(std::string_view server) {
  const std::string_view host = server.substr(0, server.rfind(':'));
  return host == "localhost" || host == "[::1]" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == host.npos);
}

std::shared_ptr<grpc::ChannelCredentials> trusting(const std::string& path) {
  grpc::SslCredentialsOptions tls;
  std::ifstream file(path);
  std::getline(file, tls.pem_root_certs, '\0');
  if (!file.is_open() || file.bad()) {
    throw Error("cannot read the certificate " + path + ": " + std::strerror(errno));
  }
  // Given an empty file, gRPC would trust the system's authorities instead.
  if (tls.pem_root_certs.find("-----BEGIN CERTIFICATE-----") == std::string::npos) {
    throw Error(path + " holds no certificate in PEM form");
  }
  return grpc::SslCredentials(tls);
}

}  // namespace

Channels::Channels(const Options& options)
    : server_(options.server),
      tls_ca_(options.tls_ca),
      credentials_(tls_ca_.empty() ? grpc::InsecureChannelCredentials() : trusting(tls_ca_)) {}

std::shared_ptr<grpc::Channel> Channels::open() const {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kPingTimeoutMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A shared connection would make a rejoin wait out the backoff of the attempts before it.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (is_loopback(server_)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(server_, credentials_, arguments);
}

std::string Channels::why_unreachable(const std::string& detail) const {
  const auto says = [&](const char* words) { return detail.find(words) != detail.npos; };
  const std::string server = "the server at " + server_;
  if (tls_ca_.empty()) {
    if (says("closed") || says("reset"))
      return server + " hangs up. If it uses TLS, set MARL_TLS_CA.";
  } else if (says("wrong version") || says("WRONG_VERSION")) {
    return server + " does not answer in TLS. Leave out MARL_TLS_CA.";
  } else if (says("Handshake read")) {  // A plain server hung up, or a frozen one said nothing.
    return server + " does not answer in TLS, or at all. If it has no TLS, leave out MARL_TLS_CA.";
  } else if (says("handshake failure") || says("HANDSHAKE_FAILURE")) {
    return server +
           " refuses the handshake. Its certificate may have a key that gRPC cannot use, "
           "such as P-521 or Ed25519.";
  } else if (says("not in peer certificate")) {
    return server + " has a certificate for another host name";
  } else if (says("verify failed") || says("VERIFY_FAILED")) {
    return server + " has no certificate that " + tls_ca_ + " vouches for";
  } else {  // gRPC tells only of the last address that it tried, and nothing of a damaged file.
    return "no server answers at " + server_ + " with a certificate that " + tls_ca_ +
           " vouches for: " + detail;
  }
  return "no server answers at " + server_ + ": " + detail;
}

}  // namespace marl
