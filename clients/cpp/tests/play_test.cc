// The play loop, against scripted streams.
#include <google/protobuf/text_format.h>

#include <chrono>
#include <deque>
#include <thread>

#include "check.h"
#include "stream.h"

namespace marl {
namespace {

using Script = std::deque<std::string>;

// Entries of a script that are not messages.
const std::string kNoServer = "no server", kUnrecognised = "unrecognised", kSilence = "silence";

// Delivers its script, then drops. The log gets a word for each request.
class ScriptedStream : public Stream {
 public:
  ScriptedStream(Script script, std::string& log) : script_(std::move(script)), log_(log) {}

  void send(const v1::PlayRequest& request) override {
    if (request.has_join()) log_ += " join(" + request.join().match() + ")";
    if (request.has_ready()) log_ += " ready";
    if (request.has_act()) log_ += " act(" + request.act().actions(0).action(0).data() + ")";
    if (request.has_saved()) log_ += " saved(" + request.saved().state().at("letter") + ")";
    if (request.has_leave()) log_ += " leave(" + request.leave().reason() + ")";
  }

  v1::PlayResponse receive() override {
    if (script_.empty() || !connected()) throw Dropped("dropped");
    if (script_.front() == kUnrecognised) throw Unrecognised(kUnrecognised);
    if (script_.front() == kSilence) {
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      throw Dropped("dropped");
    }
    v1::PlayResponse response;
    CHECK(google::protobuf::TextFormat::ParseFromString(script_.front(), &response));
    script_.pop_front();
    return response;
  }

  bool connected() const override { return script_ != Script{kNoServer}; }

 private:
  Script script_;
  std::string& log_;
};

// Answers with a new letter whenever it is asked, so an answer that is made twice shows.
class Speller : public Agent {
 public:
  Leaves act(const Rows&) override { return {Tensor(std::vector{letter_++})}; }
  State save() override { return {{"letter", {letter_++}}}; }
  void load(const State& state) override { letter_ = state.at("letter")[0]; }

 private:
  char letter_ = 'a';
};

// What a player sends to a stream for each script, and last the error that it ends with.
std::string exchange(const Options& options, std::deque<Script> scripts) {
  std::string log;
  const auto make_agent = [](const v1::Start&) { return std::make_unique<Speller>(); };
  const auto open = [&](const std::string& secret) {
    CHECK(!scripts.empty());
    log += "[" + secret + "]";
    auto stream = std::make_unique<ScriptedStream>(scripts.front(), log);
    scripts.pop_front();
    return stream;
  };
  const std::string error = error_of([&] { play(options, make_agent, open); });
  return log + " -> " + error;
}

std::string start(const std::string& fields) {
  return "start { ticket: 'T' seats { name: 's' } " + fields + " }";
}

std::string turn(int tick) {
  return "turn { tick: " + std::to_string(tick) + R"( rows {
    seat: 's' acts: '\1' terminated: '\0' truncated: '\0' void: '\0' copy: '....' move: '....'
    episode: '........' reward: '........' } })";
}

Options with_ticket() {
  Options options;
  options.ticket = "T";
  return options;
}

Options with_token() {
  Options options;
  options.match = "m";
  options.token = "token";
  return options;
}

void a_player_rejoins_with_its_ticket_and_repeats_its_answers() {
  const auto again = start("match: 'm' grace_seconds: 600 state { key: 'letter' value: 'p' }");
  CHECK(exchange(with_token(), {{again, turn(1)},
                                {},
                                {again, turn(1), /* an unknown kind */ "", "save { tick: 1 }"},
                                {again, "save { tick: 1 }", turn(2), "end {}"}}) ==
        "[token] join(m) ready act(p)[T] join()[T] join() ready act(p) saved(q)"
        "[T] join() ready saved(q) act(r) -> ");
}

void each_match_gets_a_new_agent_even_if_the_end_between_was_lost() {
  CHECK(exchange(with_ticket(), {{start("match: 'x' grace_seconds: 600"), turn(1), turn(2)},
                                 {start("match: 'y'"), turn(2), "end { more: true }",
                                  start("match: 'z'"), turn(1), "end {}"}}) ==
        "[T] join() ready act(a) act(b)[T] join() ready act(a) ready act(a) -> ");
}

void a_player_gives_up_after_its_grace() {
  CHECK(exchange(with_ticket(), {{start("grace_seconds: 0")}}) == "[T] join() ready -> dropped");
}

void on_a_clock_a_player_tries_for_longer_than_its_grace() {
  CHECK(exchange(with_ticket(), {{start("grace_seconds: 0 clock {}")}, {kNoServer}, {"end {}"}}) ==
        "[T] join() ready[T] join()[T] join() -> ");
}

void a_break_before_the_first_start_is_mended_but_no_server_is_waited_for() {
  CHECK(exchange(with_ticket(), {{}, {kNoServer}, {"end {}"}}) ==
        "[T] join()[T] join()[T] join() -> ");
  CHECK(exchange(with_ticket(), {{kNoServer}}) == "[T] join() -> dropped");
}

void each_break_between_matches_has_its_own_grace() {
  const Script match = {start("grace_seconds: 0.04"), "end { more: true }"};
  CHECK(exchange(with_ticket(), {match, {kSilence}, {"end {}"}}) ==
        "[T] join() ready[T] join()[T] join() -> ");
}

void seats_that_were_freed_before_the_first_tick_are_taken_again() {
  const auto waiting = start("match: 'm' grace_seconds: 600");
  CHECK(exchange(with_token(), {{waiting}, {kUnrecognised}, {waiting, turn(1)}, {kUnrecognised}}) ==
        "[token] join(m) ready[T] join()[token] join(m) ready act(a)[T] join() -> unrecognised");
}

void a_rejected_player_leaves_and_says_why() {
  CHECK(exchange(with_ticket(), {{start(""), turn(1), "rejected { reason: 'masked' }"}}) ==
        "[T] join() ready act(a) leave(masked) -> masked");
}

}  // namespace
}  // namespace marl

int main() {
  marl::a_player_rejoins_with_its_ticket_and_repeats_its_answers();
  marl::each_match_gets_a_new_agent_even_if_the_end_between_was_lost();
  marl::a_player_gives_up_after_its_grace();
  marl::on_a_clock_a_player_tries_for_longer_than_its_grace();
  marl::a_break_before_the_first_start_is_mended_but_no_server_is_waited_for();
  marl::each_break_between_matches_has_its_own_grace();
  marl::seats_that_were_freed_before_the_first_tick_are_taken_again();
  marl::a_rejected_player_leaves_and_says_why();
}
