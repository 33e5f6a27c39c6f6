#include "marl/random_agent.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "marl/text.h"

namespace marl {
namespace {

constexpr char kGenerator[] = "mt19937_64.txt";

// Draws a value of a space for each row. Leaves get the widest dtype of their kind, which the
// server casts.
class Sampler {
 public:
  Sampler(std::mt19937_64& generator, const Rows& rows) : generator_(generator), rows_(rows) {}

  void append(const v1::Space& space, Leaves& leaves) {
    switch (space.kind_case()) {
      case v1::Space::kBox:
        return leaves.push_back(box(space.box()));
      case v1::Space::kDiscrete:
        return leaves.push_back(choices({}, {space.discrete().n()}, {space.discrete().start()}));
      case v1::Space::kMultiDiscrete: {
        const Tensor counts(space.multi_discrete().nvec()), starts(space.multi_discrete().start());
        return leaves.push_back(
            choices(counts.shape(), counts.values<int64_t>(), starts.values<int64_t>()));
      }
      case v1::Space::kMultiBinary: {
        const auto& shape = space.multi_binary().shape();
        return leaves.push_back(
            fill({shape.begin(), shape.end()}, [&](size_t) -> int8_t { return between(0, 1); }));
      }
      case v1::Space::kText:
        return leaves.push_back(text(space.text()));
      case v1::Space::kDict:
        for (const v1::Space& child : space.dict().spaces()) append(child, leaves);
        return;
      case v1::Space::kTuple:
        for (const v1::Space& child : space.tuple().spaces()) append(child, leaves);
        return;
      case v1::Space::KIND_NOT_SET:
        throw Error("seat " + rows_.seat.name() + " has a kind of space newer than this client");
    }
  }

 private:
  template <class T>
  T between(T low, T high) {
    return std::uniform_int_distribution<T>(low, high)(generator_);
  }

  double between(double low, double high) {
    std::exponential_distribution<> exponential;
    if (std::isinf(low) && std::isinf(high)) return std::normal_distribution<>()(generator_);
    if (std::isinf(high)) return low + exponential(generator_);
    if (std::isinf(low)) return high - exponential(generator_);
    // high - low can overflow, which lerp avoids.
    return std::lerp(low, high, std::uniform_real_distribution<>()(generator_));
  }

  // A tensor [rows, shape...] whose element i, counted over all rows, is draw(i).
  template <class Draw>
  Tensor fill(Shape shape, Draw draw) {
    shape.insert(shape.begin(), rows_.size());
    std::vector<decltype(draw(0))> values(element_count(shape));
    for (size_t i = 0; i < values.size(); ++i) values[i] = draw(i);
    return {shape, values};
  }

  Tensor box(const v1::Box& space) {
    switch (space.low().dtype()) {
      case v1::DTYPE_FLOAT16:
      case v1::DTYPE_FLOAT32:
      case v1::DTYPE_FLOAT64:
        return box_of<double>(space);
      case v1::DTYPE_UINT64:
        return box_of<uint64_t>(space);
      default:
        return box_of<int64_t>(space);
    }
  }

  template <class T>
  Tensor box_of(const v1::Box& space) {
    // A bound is a scalar or has the space's shape. Either way it repeats.
    const auto low = Tensor(space.low()).values<T>(), high = Tensor(space.high()).values<T>();
    return fill({space.shape().begin(), space.shape().end()},
                [&](size_t i) { return between(low[i % low.size()], high[i % high.size()]); });
  }

  // Part p of each row is one of counts[p] integers from starts[p] on.
  Tensor choices(Shape shape, const std::vector<int64_t>& counts,
                 const std::vector<int64_t>& starts) {
    const auto mask = rows_.mask ? rows_.mask->values<bool>() : std::vector<bool>();
    size_t cursor = 0;
    return fill(std::move(shape), [&](size_t i) {
      const size_t part = i % counts.size();
      std::vector<int64_t> legal;
      for (int64_t choice = 0; rows_.mask && choice < counts[part]; ++choice) {
        if (mask.at(cursor++)) legal.push_back(choice);
      }
      return starts.at(part) + (legal.empty() ? between<int64_t>(0, counts[part] - 1) : any(legal));
    });
  }

  Tensor text(const v1::Text& space) {
    const auto charset = code_points(space.charset());
    uint32_t length = 0;
    return fill({space.max_length()}, [&](size_t i) {
      const size_t position = i % space.max_length();
      if (position == 0) length = between(space.min_length(), space.max_length());
      return position < length && !charset.empty() ? any(charset) : 0;
    });
  }

  template <class T>
  T any(const std::vector<T>& values) {
    return values[between<size_t>(0, values.size() - 1)];
  }

  std::mt19937_64& generator_;
  const Rows& rows_;
};

}  // namespace

Leaves RandomAgent::act(const Rows& rows) {
  Leaves leaves;
  Sampler(generator_, rows).append(rows.seat.action_space(), leaves);
  return leaves;
}

State RandomAgent::save() {
  std::ostringstream text;
  text << generator_;
  return {{kGenerator, text.str()}};
}

void RandomAgent::load(const State& state) {
  if (state.contains(kGenerator)) std::istringstream(state.at(kGenerator)) >> generator_;
}

}  // namespace marl
