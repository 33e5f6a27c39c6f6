#include "parts.h"

#include <utility>

#include "marl/error.h"

namespace marl {

std::vector<v1::PlayRequest> split(const v1::PlayRequest& request) {
  if (request.ByteSizeLong() <= kPartBytes) return {request};
  std::string bytes;
  if (!request.SerializeToString(&bytes)) throw Error("a message cannot exceed 2 GiB");
  std::vector<v1::PlayRequest> parts;
  for (size_t offset = 0; offset < bytes.size(); offset += kPartBytes) {
    parts.emplace_back().mutable_part()->set_data(bytes.substr(offset, kPartBytes));
  }
  parts.back().mutable_part()->set_last(true);
  return parts;
}

std::optional<v1::PlayResponse> Assembler::add(v1::PlayResponse response) {
  if (!response.has_part()) return response;
  bytes_ += response.part().data();
  if (!response.part().last()) return std::nullopt;
  if (!response.ParseFromString(std::exchange(bytes_, {}))) {
    throw Error("the server's parts do not make a message");
  }
  return response;
}

}  // namespace marl
