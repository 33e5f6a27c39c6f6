#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <chrono>

#include "parts.h"
#include "stream.h"

namespace marl {
namespace {

using Deadline = std::chrono::system_clock::time_point;

constexpr char kMethod[] = "/marl.v1.MatchService/Play";
constexpr int kPingEveryMs = 20'000;
constexpr int kPingTimeoutMs = 40'000;
constexpr std::chrono::seconds kClosingTime(5);

bool is_loopback(std::string_view server) {
  const std::string_view host = server.substr(0, server.rfind(':'));
  return host == "localhost" || host == "[::1]" ||
         (host.starts_with("127.") && host.find_first_not_of("0123456789.") == host.npos);
}

std::shared_ptr<grpc::Channel> open_channel(const Options& options) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingEveryMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingTimeoutMs);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kPingTimeoutMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A shared connection would make a rejoin wait out the backoff of the attempts before it.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  if (is_loopback(options.server)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(options.server, grpc::InsecureChannelCredentials(), arguments);
}

// gRPC's generic stub is asynchronous, so each operation is started and then awaited.
class GrpcStream : public Stream {
 public:
  GrpcStream(const Options& options, const std::string& secret)
      : server_(options.server), stub_(open_channel(options)) {
    if (!secret.empty()) context_.AddMetadata("authorization", "Bearer " + secret);
    call_ = stub_.PrepareCall(&context_, kMethod, &queue_);
    call_->StartCall(this);
    connected_ = writable_ = await();
  }

  ~GrpcStream() override {
    if (!finished_) close();
    queue_.Shutdown();
    await();
  }

  void send(const v1::PlayRequest& request) override {
    for (const v1::PlayRequest& piece : split(request)) {
      if (!writable_) return;
      call_->Write(piece, this);
      writable_ = await();
    }
  }

  v1::PlayResponse receive() override {
    while (auto piece = read()) {
      if (auto whole = assembler_.add(std::move(*piece))) return std::move(*whole);
    }
    const grpc::Status status = finish();
    switch (status.error_code()) {
      case grpc::OK:
        throw Dropped(server_ + " closed the stream");
      case grpc::UNAVAILABLE:
      case grpc::CANCELLED:
        throw Dropped("no connection to " + server_ + ": " + status.error_message());
      case grpc::UNAUTHENTICATED:
        throw Unrecognised(status.error_message());
      default:
        throw Error(status.error_message());
    }
  }

  bool connected() const override { return connected_; }

 private:
  // Whether the one operation under way succeeded. At the deadline, the call is cancelled.
  bool await() {
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, deadline_) == grpc::CompletionQueue::TIMEOUT) {
      context_.TryCancel();
      queue_.Next(&tag, &ok);
    }
    return ok;
  }

  std::optional<v1::PlayResponse> read() {
    v1::PlayResponse piece;
    call_->Read(&piece, this);
    return await() ? std::optional(std::move(piece)) : std::nullopt;
  }

  grpc::Status finish() {
    grpc::Status status;
    call_->Finish(&status, this);
    await();
    writable_ = false;
    finished_ = true;
    return status;
  }

  // A finished write is not a delivery, so a Leave is safe only once the server has closed too.
  void close() {
    deadline_ = std::chrono::system_clock::now() + kClosingTime;
    if (writable_) {
      call_->WritesDone(this);
      await();
    }
    while (read()) continue;
    finish();
  }

  std::string server_;
  grpc::TemplatedGenericStub<v1::PlayRequest, v1::PlayResponse> stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::PlayRequest, v1::PlayResponse>> call_;
  Assembler assembler_;
  Deadline deadline_ = Deadline::max();
  bool connected_ = false;
  bool writable_ = false;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<Stream> open_grpc_stream(const Options& options, const std::string& secret) {
  // gRPC aborts the process on any other character in metadata.
  if (!std::ranges::all_of(secret, [](char letter) { return letter >= ' ' && letter <= '~'; })) {
    throw Error("the ticket or token is not printable ASCII: does it end in a line break?");
  }
  return std::make_unique<GrpcStream>(options, secret);
}

}  // namespace marl
