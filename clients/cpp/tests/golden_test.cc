// Runs in tests/golden, whose messages every client's tests share.
#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <cmath>
#include <fstream>
#include <sstream>

#include "check.h"
#include "marl/random_agent.h"
#include "marl/text.h"
#include "parts.h"

namespace marl {
namespace {

using Json = google::protobuf::Value;

std::string read(const std::string& name) {
  std::ifstream file(name, std::ios::binary);
  CHECK(file);
  return (std::ostringstream() << file.rdbuf()).str();
}

v1::PlayResponse response(const std::string& name) {
  v1::PlayResponse message;
  CHECK(message.ParseFromString(read(name + ".binpb")));
  return message;
}

Json json(const std::string& name) {
  Json value;
  CHECK(google::protobuf::util::JsonStringToMessage(read(name + ".json"), &value).ok());
  return value;
}

const Json& field(const Json& object, const char* key) {
  return object.struct_value().fields().at(key);
}

const auto& items(const Json& list) { return list.list_value().values(); }

template <class T>
std::vector<T> numbers(const Json& list) {
  std::vector<T> result;
  for (const Json& item : items(list)) {
    T number = item.has_bool_value() ? item.bool_value() : item.number_value();
    if (item.has_string_value()) CHECK(std::istringstream(item.string_value()) >> number);
    result.push_back(number);
  }
  return result;
}

void check_tensor(const Tensor& tensor, const Json& expected) {
  std::string dtype = "DTYPE_";
  for (char letter : field(expected, "dtype").string_value()) dtype += std::toupper(letter);
  CHECK(v1::Dtype_Name(tensor.dtype()) == dtype);
  CHECK(tensor.shape() == numbers<uint32_t>(field(expected, "shape")));
  const Json& values = field(expected, "values");
  CHECK(tensor.values<double>() == numbers<double>(values));
  if (dtype == "DTYPE_INT64") CHECK(tensor.values<int64_t>() == numbers<int64_t>(values));
  if (dtype == "DTYPE_UINT64") CHECK(tensor.values<uint64_t>() == numbers<uint64_t>(values));
}

const v1::Start kStart = response("start").start();
const v1::Turn kTurn = response("turn").turn();
const v1::PlayRequest kAct = [] {
  v1::PlayRequest message;
  CHECK(message.ParseFromString(read("act.binpb")));
  return message;
}();

enum { kLearner, kDials, kDtypes, kNested, kSeats = 5 };

Rows rows_of(int seat) { return {kStart.seats(seat), kTurn.rows(seat)}; }

void rows_have_the_golden_values() {
  const Json turn = json("turn");
  for (int seat = 0; seat < kSeats; ++seat) {
    const Rows rows = rows_of(seat);
    const Json& expected = items(field(turn, "rows")).at(seat);
    CHECK(rows.copy == numbers<int32_t>(field(expected, "copy")));
    CHECK(rows.episode == numbers<int64_t>(field(expected, "episode")));
    CHECK(rows.move == numbers<int32_t>(field(expected, "move")));
    CHECK(rows.reward == numbers<double>(field(expected, "reward")));
    CHECK(rows.terminated == numbers<bool>(field(expected, "terminated")));
    CHECK(rows.truncated == numbers<bool>(field(expected, "truncated")));
    CHECK(rows.voided == numbers<bool>(field(expected, "void")));
    CHECK(rows.acts == numbers<bool>(field(expected, "acts")));
    CHECK(rows.mask.has_value() != field(expected, "mask").has_null_value());
    if (rows.mask) check_tensor(*rows.mask, field(expected, "mask"));
    int leaf = 0;
    for (const Json& tensor : items(field(expected, "observation"))) {
      check_tensor(rows.leaf(rows.seat.observation_leaves(leaf++).path()), tensor);
    }
  }
}

void acting_leaves_out_final_rows() {
  const Rows rows = rows_of(kLearner).acting();
  CHECK(rows.move == std::vector{0, 2});
  CHECK(rows.leaf() == Tensor({2, 2}, std::vector<float>{0, 1, -1, 0.25}));
}

void text_goes_both_ways() {
  const Tensor words = rows_of(kNested).leaf("/words");
  CHECK(to_utf8(words[0].values<uint32_t>()) == "é雪🎲");
  CHECK(to_utf8(words[1].values<uint32_t>()) == "a");
  CHECK(code_points("aé雪🎲") == std::vector<uint32_t>{97, 233, 38634, 127922});
}

void actions_encode_to_the_golden_bytes() {
  const std::vector<Leaves> chosen = {{Tensor(std::vector<int64_t>{1, -1})},
                                      {Tensor({2, 2}, std::vector<int32_t>{2, -1, 1, 1})},
                                      rows_of(kDtypes).observation,
                                      rows_of(kNested).observation};
  v1::PlayRequest request;
  request.mutable_act()->set_tick(kTurn.tick());
  for (size_t seat = 0; seat < chosen.size(); ++seat) {
    v1::Actions& actions = *request.mutable_act()->add_actions();
    actions.set_seat(kStart.seats(seat).name());
    for (const Tensor& leaf : chosen[seat]) *actions.add_action() = leaf.encode();
  }
  CHECK(request.SerializeAsString() == read("act.binpb"));
}

void random_actions_keep_to_masks_and_bounds() {
  RandomAgent agent(0);
  for (int draw = 0; draw < 50; ++draw) {
    for (int seat : {kLearner, kDials}) {
      CHECK(agent.act(rows_of(seat).acting()).at(0).values<int>() ==
            Tensor(kAct.act().actions(seat).action(0)).values<int>());
    }
    const Leaves boxes = agent.act(rows_of(kDtypes));
    auto leaf = boxes.begin();
    for (const v1::Space& space : kStart.seats(kDtypes).action_space().dict().spaces()) {
      CHECK(leaf->shape() == Shape{1, 3});
      for (double value : leaf++->values<double>()) {
        CHECK(value >= Tensor(space.box().low()).values<double>()[0]);
        CHECK(value <= Tensor(space.box().high()).values<double>()[0]);
      }
    }
    const Leaves nested = agent.act(rows_of(kNested));
    CHECK(!to_utf8(nested.at(0)[1].values<uint32_t>()).empty());
    CHECK(std::isfinite(nested.at(2).values<double>()[1]));
    CHECK(nested.at(3)[1].values<double>()[1] <= 5);
    CHECK(nested.at(4).values<int64_t>()[1] >= 9007199254740993);
  }
}

void a_restored_random_agent_goes_on_as_before() {
  RandomAgent saved(1), restored(2);
  restored.load(saved.save());
  CHECK(saved.act(rows_of(kDtypes)) == restored.act(rows_of(kDtypes)));
}

void parts_make_the_turn_each_time() {
  Assembler assembler;
  for (int time = 0; time < 2; ++time) {
    CHECK(!assembler.add(response("turn.part0")));
    CHECK(!assembler.add(response("turn.part1")));
    const v1::Turn turn = assembler.add(response("turn.part2")).value().turn();
    CHECK(turn.DebugString() == kTurn.DebugString());
  }
}

void only_a_large_request_is_split() {
  CHECK(split(kAct).at(0).has_act());
  v1::PlayRequest large;
  large.mutable_leave()->set_reason(std::string(2 * kPartBytes, 'x'));
  const auto parts = split(large);
  CHECK(parts.size() == 3 && !parts[1].part().last() && parts[2].part().last());
  CHECK(parts[0].part().data() + parts[1].part().data() + parts[2].part().data() ==
        large.SerializeAsString());
}

void mistakes_are_named() {
  CHECK(error_of([] {
          Tensor({2, 2}, std::vector{1, 2, 3});
        }) == "a tensor of 4 DTYPE_INT32 needs 16 bytes, not 12");
  CHECK(error_of([] { rows_of(kLearner).leaf()[3]; }) == "the tensor has no row 3");
  CHECK(error_of([] { rows_of(kDials).leaf("/x"); }) == "seat dials observes no '/x', only ''");
}

}  // namespace
}  // namespace marl

int main() {
  marl::rows_have_the_golden_values();
  marl::acting_leaves_out_final_rows();
  marl::text_goes_both_ways();
  marl::actions_encode_to_the_golden_bytes();
  marl::random_actions_keep_to_masks_and_bounds();
  marl::a_restored_random_agent_goes_on_as_before();
  marl::parts_make_the_turn_each_time();
  marl::only_a_large_request_is_split();
  marl::mistakes_are_named();
}
