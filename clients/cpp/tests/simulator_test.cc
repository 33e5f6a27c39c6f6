// A simulator's answers, against a scripted stream.
#include <google/protobuf/text_format.h>

#include <cmath>
#include <deque>

#include "check.h"
#include "parts.h"
#include "simulation.h"

namespace marl {
namespace {

// Delivers its commands, then ends with OK.
struct ScriptedStream : SimulateStream {
  void send(const v1::SimulateRequest& request) override { answers.push_back(request); }

  v1::SimulateResponse receive() override {
    if (commands.empty()) throw Closed("closed");
    v1::SimulateResponse command;
    CHECK(google::protobuf::TextFormat::ParseFromString(commands.front(), &command));
    commands.pop_front();
    return command;
  }

  bool connected() const override { return true; }

  std::deque<std::string> commands;
  std::vector<v1::SimulateRequest> answers;
};

// Adds its actions to its seed, and shows the sum in every field.
struct Adder : Env {
  v1::Declaration declare() const override {
    v1::Declaration declaration;
    declaration.add_agents()->set_masked(true);
    return declaration;
  }

  TimeStep reset(uint32_t seed) override { return show(seed); }

  TimeStep step(const std::vector<Leaves>& actions) override {
    return show(sum + actions[0][0].values<int>()[0]);
  }

  std::optional<Tensor> render() const override {
    if (sum == 0) return std::nullopt;
    return Tensor({1024, 512, 3}, std::vector<uint8_t>(1024 * 512 * 3, sum));
  }

  TimeStep show(int value) {
    if (value == 13) throw Error("unlucky");
    sum = value;
    const bool odd = sum % 2;
    const Leaves leaves = {Tensor(std::vector{sum, -sum})};
    TimeStep::Agent agent = {leaves, sum / 2.0, {odd, true}, !odd, odd, !odd};
    if (odd) agent.info["sum"] = sum;
    return {{agent}, odd, !odd, leaves};
  }

  int sum = 0;
};

std::vector<v1::SimulateRequest> answers_to(std::deque<std::string> commands) {
  ScriptedStream stream;
  stream.commands = std::move(commands);
  serve(stream, 3, [] { return std::make_unique<Adder>(); });
  return stream.answers;
}

void a_time_step_has_a_row_for_each_copy_that_is_named() {
  const auto answers = answers_to({"reset { copies: [0, 1, 2] seeds: [10, 20, 30] }",
                                   R"(step { copies: [0, 2] with_state: true agents {
                                      leaves { dtype: DTYPE_INT8 shape: 2 data: '\2\3' } } })"});
  CHECK(answers[0].declaration().copies() == 3 && answers[0].declaration().partial_steps());
  CHECK(answers[1].time_step().state().empty());
  const v1::TimeStep& step = answers[2].time_step();
  const v1::TimeStep::Agent& agent = step.agents(0);
  const Tensor sums({2, 2}, std::vector{12, -12, 33, -33});
  const Tensor odd(std::vector{false, true}), even(std::vector{true, false});
  CHECK(Tensor(agent.observation(0)) == sums && Tensor(step.state(0)) == sums);
  CHECK(Tensor(agent.reward()) == Tensor(std::vector{6.0, 16.5}));
  CHECK(Tensor(agent.mask()) == Tensor({2, 2}, std::vector{false, true, true, true}));
  CHECK(Tensor(agent.acting()) == even);
  CHECK(Tensor(agent.terminated()) == odd && Tensor(step.terminated()) == odd);
  CHECK(Tensor(agent.truncated()) == even && Tensor(step.truncated()) == even);
  const auto info = Tensor(agent.info().at("sum")).values<double>();
  CHECK(std::isnan(info[0]) && info[1] == 33);
}

void an_exception_is_a_failure_and_the_simulator_goes_on() {
  const auto answers = answers_to(
      {"reset { copies: 0 seeds: 13 }", /* an unknown kind */ "", "reset { copies: 0 seeds: 1 }"});
  CHECK(answers[1].failure() == "unlucky" && answers[2].has_failure());
  CHECK(answers[3].has_time_step());
}

void a_picture_is_empty_or_travels_in_parts() {
  const auto answers =
      answers_to({"render {}", "reset { copies: 1 seeds: 7 }", "render {copy: 1}"});
  CHECK(answers[1].has_picture() && answers[1].picture().ByteSizeLong() == 0);
  const auto parts = split(answers[3]);
  Assembler assembler;
  CHECK(parts.size() == 2 && !assembler.add(parts[0]));
  CHECK(assembler.add(parts[1]).value().picture().data() == std::string(1024 * 512 * 3, 7));
}

void arguments_keep_the_names_and_types_of_their_defaults() {
  const Arguments defaults = {{"b", false}, {"d", 0.5}, {"i", 1}, {"s", "x"}};
  CHECK(parse_arguments(defaults, R"({"b": true, "d": 2, "s": "y", "render_mode": "rgb_array"})") ==
        Arguments{{"b", true}, {"d", 2.0}, {"i", 1}, {"s", "y"}});
  const auto refusal = [&](const char* kwargs) {
    return error_of([&] { parse_arguments(defaults, kwargs); });
  };
  CHECK(refusal(R"({"j": 1})") == "the env has no argument 'j'. It has b, d, i, s");
  CHECK(refusal(R"({"i": 1.5})") == "the argument 'i' must be a 32-bit integer");
  CHECK(refusal(R"({"d": "1"})") == "the argument 'd' must be a number");
  CHECK(refusal("i=1") == "MARL_KWARGS must be a JSON object, not i=1");
}

}  // namespace
}  // namespace marl

int main() {
  marl::a_time_step_has_a_row_for_each_copy_that_is_named();
  marl::an_exception_is_a_failure_and_the_simulator_goes_on();
  marl::a_picture_is_empty_or_travels_in_parts();
  marl::arguments_keep_the_names_and_types_of_their_defaults();
}
