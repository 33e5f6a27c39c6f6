// Messages of any size, as `Part` in tensor.proto describes.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "marl/error.h"

namespace marl {

constexpr size_t kPartBytes = 1 << 20;

// The request itself if it is small enough, and otherwise its parts.
template <class Request>
std::vector<Request> split(const Request& request) {
  if (request.ByteSizeLong() <= kPartBytes) return {request};
  std::string bytes;
  if (!request.SerializeToString(&bytes)) throw Error("a message cannot exceed 2 GiB");
  std::vector<Request> parts;
  for (size_t offset = 0; offset < bytes.size(); offset += kPartBytes) {
    parts.emplace_back().mutable_part()->set_data(bytes.substr(offset, kPartBytes));
  }
  parts.back().mutable_part()->set_last(true);
  return parts;
}

// Joins the parts that one stream delivers.
class Assembler {
 public:
  // The whole message, if `response` is one or completes one.
  template <class Response>
  std::optional<Response> add(Response response) {
    if (!response.has_part()) return response;
    bytes_ += response.part().data();
    if (!response.part().last()) return std::nullopt;
    if (!response.ParseFromString(std::exchange(bytes_, {}))) {
      throw Error("the server's parts do not make a message");
    }
    return response;
  }

 private:
  std::string bytes_;
};

}  // namespace marl
