#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <chrono>

#include "channel.h"
#include "parts.h"
#include "simulation.h"
#include "stream.h"

namespace marl {
namespace {

using Deadline = std::chrono::system_clock::time_point;

constexpr char kPlay[] = "/marl.v1.MatchService/Play";
constexpr char kSimulate[] = "/marl.v1.SimulatorService/Simulate";
constexpr std::chrono::seconds kClosingTime(5);

// Whether a proxy has cut the stream, which gRPC reports as it does a fault in the server.
bool is_cut(const grpc::Status& status) {
  const auto says = [&](const char* words) {
    return status.error_message().find(words) != std::string::npos;
  };
  return (status.error_code() == grpc::INTERNAL || status.error_code() == grpc::UNKNOWN) &&
         (says("RST_STREAM") || says("Stream removed") || says("No status received"));
}

// gRPC's generic stub is asynchronous, so each operation is started and then awaited.
template <class Request, class Response>
class GrpcStream : public BasicStream<Request, Response> {
 public:
  GrpcStream(const Channels& channels, const char* method, const std::string& secret)
      : channels_(channels), stub_(channels.open()) {
    // gRPC aborts the process on any other character in metadata.
    if (!std::ranges::all_of(secret, [](char letter) { return letter >= ' ' && letter <= '~'; })) {
      throw Error("the ticket or token is not printable ASCII: does it end in a line break?");
    }
    if (!secret.empty()) context_.AddMetadata("authorization", "Bearer " + secret);
    call_ = stub_.PrepareCall(&context_, method, &queue_);
    call_->StartCall(this);
    connected_ = writable_ = await();
  }

  ~GrpcStream() override {
    if (!finished_) close();
    queue_.Shutdown();
    await();
  }

  void send(const Request& request) override {
    for (const Request& piece : split(request)) {
      if (!writable_) return;
      call_->Write(piece, this);
      writable_ = await();
    }
  }

  Response receive() override {
    while (auto piece = read()) {
      if (auto whole = assembler_.add(std::move(*piece))) return std::move(*whole);
    }
    const grpc::Status status = finish();
    switch (is_cut(status) ? grpc::UNAVAILABLE : status.error_code()) {
      case grpc::OK:
        throw Closed(channels_.server() + " closed the stream");
      case grpc::UNAVAILABLE:
      case grpc::CANCELLED:
        if (!connected_) throw Dropped(channels_.why_unreachable(status.error_message()));
        throw Dropped("lost the server at " + channels_.server() + ": " + status.error_message());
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

  std::optional<Response> read() {
    Response piece;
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

  Channels channels_;
  grpc::TemplatedGenericStub<Request, Response> stub_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<Request, Response>> call_;
  Assembler assembler_;
  Deadline deadline_ = Deadline::max();
  bool connected_ = false;
  bool writable_ = false;
  bool finished_ = false;
};

}  // namespace

OpenStream grpc_streams(const Options& options) {
  return [channels = Channels(options)](const std::string& secret) {
    return std::make_unique<GrpcStream<v1::PlayRequest, v1::PlayResponse>>(channels, kPlay, secret);
  };
}

std::unique_ptr<SimulateStream> open_simulate_stream(const Options& options) {
  return std::make_unique<GrpcStream<v1::SimulateRequest, v1::SimulateResponse>>(
      Channels(options), kSimulate, options.ticket);
}

}  // namespace marl
