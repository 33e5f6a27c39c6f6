#include <google/protobuf/struct.pb.h>
#include <google/protobuf/util/json_util.h>

#include <charconv>
#include <climits>
#include <cmath>
#include <iostream>

#include "simulation.h"

namespace marl {
namespace {

using google::protobuf::RepeatedPtrField;
using google::protobuf::Value;

// These four read a JSON value, or name what it should have been.

const char* assign(bool& target, const Value& value) {
  target = value.bool_value();
  return value.has_bool_value() ? nullptr : "true or false";
}

const char* assign(int& target, const Value& value) {
  const double number = value.has_number_value() ? value.number_value() : NAN;
  if (number != std::trunc(number) || std::abs(number) > INT_MAX) return "a 32-bit integer";
  target = number;
  return nullptr;
}

const char* assign(double& target, const Value& value) {
  target = value.number_value();
  return value.has_number_value() ? nullptr : "a number";
}

const char* assign(std::string& target, const Value& value) {
  target = value.string_value();
  return value.has_string_value() ? nullptr : "a string";
}

// A tensor of what `field` gives for each row.
template <class Row, class Field>
v1::Tensor column_of(const std::vector<Row>& rows, Field field) {
  std::vector<std::decay_t<std::invoke_result_t<Field, const Row&>>> values;
  for (const Row& row : rows) values.push_back(std::invoke(field, row));
  if constexpr (std::is_same_v<decltype(values), std::vector<Tensor>>) {
    return Tensor::stack(values).encode();
  } else {
    return Tensor(values).encode();
  }
}

template <class Row>
void write_leaves(const std::vector<Row>& rows, Leaves Row::*field,
                  RepeatedPtrField<v1::Tensor>& message) {
  const size_t count = (rows.at(0).*field).size();
  for (const Row& row : rows) {
    if ((row.*field).size() != count) throw Error("copies differ in their number of leaves");
  }
  for (size_t leaf = 0; leaf < count; ++leaf) {
    *message.Add() = column_of(rows, [&](const Row& row) { return (row.*field)[leaf]; });
  }
}

void write_agent(const std::vector<TimeStep::Agent>& rows, bool masked,
                 v1::TimeStep::Agent& message) {
  using Row = TimeStep::Agent;
  write_leaves(rows, &Row::observation, *message.mutable_observation());
  *message.mutable_reward() = column_of(rows, &Row::reward);
  *message.mutable_acting() = column_of(rows, &Row::acting);
  *message.mutable_terminated() = column_of(rows, &Row::terminated);
  *message.mutable_truncated() = column_of(rows, &Row::truncated);
  if (masked) {
    *message.mutable_mask() = column_of(rows, [](const Row& row) { return Tensor(row.mask); });
  }
  for (const Row& some : rows) {
    for (const auto& entry : some.info) {
      const std::string& name = entry.first;
      if (message.info().contains(name)) continue;
      (*message.mutable_info())[name] = column_of(
          rows, [&](const Row& row) { return row.info.contains(name) ? row.info.at(name) : NAN; });
    }
  }
}

// The copies, and each command's answer.
class Simulation {
 public:
  v1::SimulateRequest declare(uint32_t copies,
                              const std::function<std::unique_ptr<Env>()>& make_env) {
    while (envs_.size() < copies) envs_.push_back(make_env());
    declaration_ = envs_.at(0)->declare();
    declaration_.set_copies(copies);
    declaration_.set_partial_steps(true);
    v1::SimulateRequest request;
    *request.mutable_declaration() = declaration_;
    return request;
  }

  v1::SimulateRequest answer(const v1::SimulateResponse& command) {
    v1::SimulateRequest request;
    if (command.has_reset()) {
      *request.mutable_time_step() = encode(reset(command.reset()), command.reset().with_state());
    } else if (command.has_step()) {
      *request.mutable_time_step() = encode(step(command.step()), command.step().with_state());
    } else if (command.has_render()) {
      const std::optional<Tensor> picture = envs_.at(command.render().copy())->render();
      *request.mutable_picture() = picture ? picture->encode() : v1::Tensor();
    } else {
      throw Error("the server sent a kind of command that this simulator does not know");
    }
    return request;
  }

 private:
  std::vector<TimeStep> reset(const v1::SimulateResponse::Reset& command) {
    std::vector<TimeStep> rows;
    for (int row = 0; row < command.copies_size(); ++row) {
      rows.push_back(envs_.at(command.copies(row))->reset(command.seeds(row)));
    }
    return rows;
  }

  std::vector<TimeStep> step(const v1::SimulateResponse::Step& command) {
    std::vector<Leaves> batches;
    for (const auto& agent : command.agents()) {
      batches.emplace_back(agent.leaves().begin(), agent.leaves().end());
    }
    std::vector<TimeStep> rows;
    for (int row = 0; row < command.copies_size(); ++row) {
      std::vector<Leaves> actions;
      for (const Leaves& batch : batches) {
        Leaves& action = actions.emplace_back();
        for (const Tensor& leaf : batch) action.push_back(leaf[row]);
      }
      rows.push_back(envs_.at(command.copies(row))->step(actions));
    }
    return rows;
  }

  v1::TimeStep encode(std::vector<TimeStep> rows, bool with_state) const {
    const size_t declared = declaration_.agents_size();
    for (const TimeStep& row : rows) {
      if (row.agents.size() == declared) continue;
      throw Error("a time step has " + std::to_string(row.agents.size()) + " agents, but " +
                  std::to_string(declared) + " were declared");
    }
    v1::TimeStep message;
    for (size_t agent = 0; agent < declared; ++agent) {
      std::vector<TimeStep::Agent> own;
      for (TimeStep& row : rows) own.push_back(std::move(row.agents[agent]));
      write_agent(own, declaration_.agents(agent).masked(), *message.add_agents());
    }
    *message.mutable_terminated() = column_of(rows, &TimeStep::terminated);
    *message.mutable_truncated() = column_of(rows, &TimeStep::truncated);
    if (with_state) write_leaves(rows, &TimeStep::state, *message.mutable_state());
    return message;
  }

  std::vector<std::unique_ptr<Env>> envs_;
  v1::Declaration declaration_;
};

v1::SimulateRequest or_failure(const std::function<v1::SimulateRequest()>& answer) {
  try {
    return answer();
  } catch (const std::exception& error) {
    v1::SimulateRequest request;
    request.set_failure(error.what());
    return request;
  }
}

std::string variable_or(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value && *value ? value : fallback;
}

}  // namespace

v1::Space box(float low, float high, const Shape& shape) {
  v1::Space space;
  space.mutable_box()->mutable_shape()->Assign(shape.begin(), shape.end());
  *space.mutable_box()->mutable_low() = Tensor({}, std::vector{low}).encode();
  *space.mutable_box()->mutable_high() = Tensor({}, std::vector{high}).encode();
  return space;
}

v1::Space discrete(int64_t n) {
  v1::Space space;
  space.mutable_discrete()->set_n(n);
  space.mutable_discrete()->set_dtype(v1::DTYPE_INT64);
  return space;
}

Arguments parse_arguments(Arguments defaults, const std::string& kwargs) {
  google::protobuf::Struct given;
  if (!google::protobuf::util::JsonStringToMessage(kwargs, &given).ok()) {
    throw Error("MARL_KWARGS must be a JSON object, not " + kwargs);
  }
  for (const auto& field : given.fields()) {
    const std::string& name = field.first;
    if (defaults.contains(name)) {
      const auto replace = [&](auto& target) { return assign(target, field.second); };
      if (const char* type = std::visit(replace, defaults[name])) {
        throw Error("the argument '" + name + "' must be " + type);
      }
    } else if (name != "render_mode") {  // The server adds it when it wants pictures.
      std::string known;
      for (const auto& each : defaults) known += (known.empty() ? "" : ", ") + each.first;
      throw Error("the env has no argument '" + name + "'. It has " +
                  (known.empty() ? "none" : known));
    }
  }
  return defaults;
}

void serve(SimulateStream& stream, uint32_t copies,
           const std::function<std::unique_ptr<Env>()>& make_env) {
  Simulation simulation;
  stream.send(or_failure([&] { return simulation.declare(copies, make_env); }));
  try {
    while (true) {
      const v1::SimulateResponse command = stream.receive();
      stream.send(or_failure([&] { return simulation.answer(command); }));
    }
  } catch (const Closed&) {  // The server has no more use for it.
  }
}

int simulate(const Arguments& defaults, const EnvFactory& make_env) {
  const auto fail = [](int status, const std::string& message) {
    std::cerr << "error: " << message << '\n';
    return status;
  };
  const Options options = Options::from_environment();
  if (options.ticket.empty()) {
    return fail(2, "set MARL_TICKET: `marl serve --env NAME=remote` shows it");
  }
  const std::string text = variable_or("MARL_COPIES", "1");
  uint32_t copies = 0;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, copies).ptr != end || copies == 0) {
    return fail(2, "MARL_COPIES must be an integer of at least 1, not '" + text + "'");
  }
  try {
    // The call comes first, since the server waits longer for a simulator that has connected.
    serve(*open_simulate_stream(options), copies,
          [&] { return make_env(parse_arguments(defaults, variable_or("MARL_KWARGS", "{}"))); });
    return 0;
  } catch (const std::exception& error) {
    return fail(1, error.what());
  }
}

}  // namespace marl
