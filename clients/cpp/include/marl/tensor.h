// Arrays of any dtype.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "marl/error.h"
#include "marl/v1/tensor.pb.h"

namespace marl {

static_assert(std::endian::native == std::endian::little, "tensor bytes are read as they lie");

using Shape = std::vector<uint32_t>;

size_t element_count(const Shape& shape);

// A float16 element, which C++20 has no type for.
struct Half {
  uint16_t bits;
  operator float() const;
};

// Calls `visitor` with a zero of the type that holds one element of `dtype`.
template <class Visitor>
auto visit_dtype(v1::Dtype dtype, Visitor visitor) {
  // clang-format off
  switch (dtype) {
    case v1::DTYPE_BOOL:    return visitor(uint8_t{});
    case v1::DTYPE_INT8:    return visitor(int8_t{});
    case v1::DTYPE_INT16:   return visitor(int16_t{});
    case v1::DTYPE_INT32:   return visitor(int32_t{});
    case v1::DTYPE_INT64:   return visitor(int64_t{});
    case v1::DTYPE_UINT8:   return visitor(uint8_t{});
    case v1::DTYPE_UINT16:  return visitor(uint16_t{});
    case v1::DTYPE_UINT32:  return visitor(uint32_t{});
    case v1::DTYPE_UINT64:  return visitor(uint64_t{});
    case v1::DTYPE_FLOAT16: return visitor(Half{});
    case v1::DTYPE_FLOAT32: return visitor(float{});
    case v1::DTYPE_FLOAT64: return visitor(double{});
    default: throw Error("unknown dtype " + std::to_string(dtype));
  }
  // clang-format on
}

template <class T>
requires std::is_integral_v<T> || std::is_same_v<T, float> || std::is_same_v<T, double>
constexpr v1::Dtype dtype_of() {
  if (std::is_same_v<T, bool>) return v1::DTYPE_BOOL;
  if (std::is_same_v<T, float>) return v1::DTYPE_FLOAT32;
  if (std::is_same_v<T, double>) return v1::DTYPE_FLOAT64;
  const int narrowest = std::is_signed_v<T> ? v1::DTYPE_INT8 : v1::DTYPE_UINT8;
  return static_cast<v1::Dtype>(narrowest + std::countr_zero(sizeof(T)));
}

// A dtype, a shape, and exactly as many bytes as those need, in C order.
class Tensor {
 public:
  Tensor(v1::Dtype dtype, Shape shape, std::string bytes);
  explicit Tensor(const v1::Tensor& message);

  template <class T>
  Tensor(Shape shape, const std::vector<T>& values)
      : Tensor(dtype_of<T>(), std::move(shape), pack(values)) {}

  // Of one dimension, as a Discrete space's actions are.
  template <class T>
  explicit Tensor(const std::vector<T>& values)
      : Tensor({static_cast<uint32_t>(values.size())}, values) {}

  // These as the rows of one tensor. They must be alike in dtype and shape.
  static Tensor stack(std::span<const Tensor> rows);

  v1::Dtype dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  std::string_view bytes() const { return bytes_; }
  size_t size() const { return element_count(shape_); }

  // All the elements, each cast to T.
  template <class T>
  std::vector<T> values() const {
    return visit_dtype(dtype_, [this](auto element) {
      std::vector<T> result(size());
      for (size_t i = 0; i < result.size(); ++i) {
        std::memcpy(&element, bytes_.data() + i * sizeof element, sizeof element);
        result[i] = static_cast<T>(element);
      }
      return result;
    });
  }

  // One index of the first dimension, without that dimension.
  Tensor operator[](size_t row) const;
  // Several indices of the first dimension.
  Tensor select(std::span<const size_t> rows) const;

  v1::Tensor encode() const;

  bool operator==(const Tensor&) const = default;

 private:
  template <class T>
  static std::string pack(const std::vector<T>& values) {
    if constexpr (std::is_same_v<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
    }
  }

  std::string_view row_bytes(size_t row) const;

  v1::Dtype dtype_;
  Shape shape_;
  std::string bytes_;
};

}  // namespace marl
