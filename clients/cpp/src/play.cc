#include "marl/play.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <iostream>
#include <thread>

#include "stream.h"

namespace marl {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// How long it tries to rejoin, where no grace is known or a clock has shortened it.
constexpr Seconds kPatience(30);
constexpr Seconds kShortestPause(0.02);
constexpr Seconds kLongestPause(1);

struct Rejected : Error {
  using Error::Error;
};

// An agent in one match. It keeps its last answers, since a new stream may ask for them again.
class Sitting {
 public:
  Sitting(v1::Start start, const AgentFactory& make_agent)
      : start_(std::move(start)), agent_(make_agent(start_)) {
    if (!start_.state().empty()) agent_->load({start_.state().begin(), start_.state().end()});
  }

  const std::string& match() const { return start_.match(); }

  const v1::PlayRequest& answer(const v1::Turn& turn) {
    if (last_act_.has_act() && last_act_.act().tick() == turn.tick()) return last_act_;
    v1::Act& act = *last_act_.mutable_act();
    act.Clear();
    act.set_tick(turn.tick());
    for (const v1::Rows& message : turn.rows()) {
      const Rows rows(seat(message.seat()), message);
      agent_->observe(rows);
      const Rows acting = rows.acting();
      if (acting.size() == 0) continue;
      v1::Actions& actions = *act.add_actions();
      actions.set_seat(message.seat());
      for (const Tensor& leaf : agent_->act(acting)) *actions.add_action() = leaf.encode();
    }
    return last_act_;
  }

  const v1::PlayRequest& answer(const v1::Save& save) {
    if (saved_tick_ == save.tick()) return last_saved_;
    const State state = agent_->save();
    *last_saved_.mutable_saved()->mutable_state() = {state.begin(), state.end()};
    saved_tick_ = save.tick();
    return last_saved_;
  }

 private:
  const v1::Seat& seat(const std::string& name) const {
    for (const v1::Seat& seat : start_.seats()) {
      if (seat.name() == name) return seat;
    }
    throw Error("the server sent rows for " + name + ", which is not this player's seat");
  }

  v1::Start start_;
  std::unique_ptr<Agent> agent_;
  v1::PlayRequest last_act_;
  v1::PlayRequest last_saved_;
  std::optional<uint64_t> saved_tick_;
};

// All that outlives a stream.
class Player {
 public:
  Player(const Options& options, const AgentFactory& make_agent)
      : options_(options), make_agent_(make_agent) {
    if (options.match.empty()) ticket_ = options.ticket;
  }

  v1::End play(const OpenStream& open) {
    while (true) {
      const auto stream = open(ticket_.empty() ? options_.token : ticket_);
      const auto opened_at = Clock::now();
      ever_connected_ |= stream->connected();
      try {
        return converse(*stream);
      } catch (const Dropped&) {
        // Between a tournament's matches a good stream is silent, so its age must tell.
        const bool was_back = !sitting_ && stream->connected() && Clock::now() - opened_at > grace_;
        if (!dropped_at_ || was_back) dropped_at_ = Clock::now();
        const Seconds away = Clock::now() - *dropped_at_;
        if (!ever_connected_ || away >= grace_) throw;
        // Pausing for as long as it has been away doubles each pause.
        std::this_thread::sleep_for(std::clamp(away, kShortestPause, kLongestPause));
      } catch (const Unrecognised&) {
        if (options_.match.empty() || ticket_.empty() || has_played_) throw;
        ticket_.clear();  // The match had not begun, so the seats are free.
      } catch (const std::exception& error) {
        v1::PlayRequest request;
        request.mutable_leave()->set_reason(error.what());
        request.mutable_leave()->set_wrong_action(dynamic_cast<const Rejected*>(&error) != nullptr);
        stream->send(request);
        throw;
      }
    }
  }

 private:
  v1::End converse(Stream& stream) {
    stream.send(join());
    while (true) {
      const v1::PlayResponse response = stream.receive();
      dropped_at_.reset();
      switch (response.message_case()) {
        case v1::PlayResponse::kStart:
          sit(response.start());
          stream.send(ready());
          break;
        case v1::PlayResponse::kTurn:
          has_played_ = true;
          stream.send(sitting().answer(response.turn()));
          break;
        case v1::PlayResponse::kSave:
          stream.send(sitting().answer(response.save()));
          break;
        case v1::PlayResponse::kRejected:
          throw Rejected(response.rejected().reason());
        case v1::PlayResponse::kEnd:
          if (response.end().before_join() && !has_played_) {
            throw Error("the ticket's tournament has already ended: " + response.end().detail());
          }
          if (!response.end().more()) return response.end();
          sitting_.reset();
          break;
        default:  // A kind that is newer than this client.
          break;
      }
    }
  }

  v1::PlayRequest join() const {
    v1::PlayRequest request;
    v1::Join& join = *request.mutable_join();
    if (ticket_.empty()) {
      join.set_match(options_.match);
      join.mutable_seats()->Add(options_.seats.begin(), options_.seats.end());
    }
    return request;
  }

  v1::PlayRequest ready() const {
    v1::PlayRequest request;
    auto& about = *request.mutable_ready()->mutable_about();
    about["agent"] = options_.name;
    about["pid"] = std::to_string(getpid());
    return request;
  }

  void sit(const v1::Start& start) {
    ticket_ = start.ticket();
    grace_ = Seconds(start.grace_seconds());
    // A clock shortens the grace, but its tournament outlives even the server.
    if (start.has_clock()) grace_ = std::max(grace_, kPatience);
    if (!sitting_ || sitting_->match() != start.match()) sitting_.emplace(start, make_agent_);
  }

  Sitting& sitting() {
    if (!sitting_) throw Error("the server began to play without a Start");
    return *sitting_;
  }

  const Options& options_;
  const AgentFactory& make_agent_;
  std::string ticket_;
  Seconds grace_ = kPatience;
  bool ever_connected_ = false;
  bool has_played_ = false;
  std::optional<Clock::time_point> dropped_at_;
  std::optional<Sitting> sitting_;
};

}  // namespace

v1::End play(const Options& options, const AgentFactory& make_agent, const OpenStream& open) {
  return Player(options, make_agent).play(open);
}

v1::End play(const Options& options, const AgentFactory& make_agent) {
  return play(options, make_agent, grpc_streams(options));
}

int run(int argc, char** argv, const AgentFactory& make_agent) {
  Options options = Options::from_environment();
  options.name = std::filesystem::path(argv[0]).filename();
  if (argc > 1) {
    options.match = argv[1];
    options.seats.assign(argv + 2, argv + argc);
  }
  if (options.match.starts_with('-') || (options.match.empty() && options.ticket.empty())) {
    std::cerr << "usage: " << options.name << " [MATCH [SEAT]...]\n"
              << "Name a match, or set MARL_TICKET. MARL_SERVER is the server's HOST:PORT, "
                 "MARL_TOKEN its token, and MARL_TLS_CA its certificate.\n";
    return 2;
  }
  try {
    const v1::End end = play(options, make_agent);
    if (end.reason() == v1::End::REASON_FINISHED) return 0;
    std::cerr << "error: play ended early: " << end.detail() << '\n';
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
  }
  return 1;
}

}  // namespace marl
