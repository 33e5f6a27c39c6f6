#include "marl/tensor.h"

#include <cmath>
#include <functional>
#include <numeric>

namespace marl {

size_t element_count(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies{});
}

Half::operator float() const {
  const int exponent = (bits >> 10) & 0x1f;
  const int fraction = bits & 0x3ff;
  const float sign = bits & 0x8000 ? -1 : 1;
  if (exponent == 0x1f) return fraction ? NAN : sign * INFINITY;
  if (exponent == 0) return std::ldexp(sign * fraction, -24);
  return std::ldexp(sign * (0x400 + fraction), exponent - 25);
}

Tensor::Tensor(v1::Dtype dtype, Shape shape, std::string bytes)
    : dtype_(dtype), shape_(std::move(shape)), bytes_(std::move(bytes)) {
  const size_t needed = size() * visit_dtype(dtype, [](auto element) { return sizeof element; });
  if (bytes_.size() != needed) {
    throw Error("a tensor of " + std::to_string(size()) + " " + v1::Dtype_Name(dtype) + " needs " +
                std::to_string(needed) + " bytes, not " + std::to_string(bytes_.size()));
  }
}

Tensor::Tensor(const v1::Tensor& message)
    : Tensor(message.dtype(), {message.shape().begin(), message.shape().end()}, message.data()) {}

Tensor Tensor::stack(std::span<const Tensor> rows) {
  if (rows.empty()) throw Error("there are no rows to stack");
  std::string bytes;
  for (const Tensor& row : rows) {
    if (row.dtype_ != rows[0].dtype_ || row.shape_ != rows[0].shape_) {
      throw Error("the rows of a tensor differ in dtype or shape");
    }
    bytes += row.bytes_;
  }
  Shape shape = rows[0].shape_;
  shape.insert(shape.begin(), rows.size());
  return {rows[0].dtype_, std::move(shape), std::move(bytes)};
}

Tensor Tensor::operator[](size_t row) const {
  const std::string_view bytes = row_bytes(row);
  return {dtype_, Shape(shape_.begin() + 1, shape_.end()), std::string(bytes)};
}

Tensor Tensor::select(std::span<const size_t> rows) const {
  if (shape_.empty()) throw Error("a scalar has no rows");
  std::string bytes;
  for (size_t row : rows) bytes += row_bytes(row);
  Shape shape = shape_;
  shape[0] = rows.size();
  return {dtype_, std::move(shape), std::move(bytes)};
}

v1::Tensor Tensor::encode() const {
  v1::Tensor message;
  message.set_dtype(dtype_);
  message.mutable_shape()->Assign(shape_.begin(), shape_.end());
  message.set_data(bytes_);
  return message;
}

std::string_view Tensor::row_bytes(size_t row) const {
  if (shape_.empty() || row >= shape_[0]) {
    throw Error("the tensor has no row " + std::to_string(row));
  }
  const size_t stride = bytes_.size() / shape_[0];
  return bytes().substr(row * stride, stride);
}

}  // namespace marl
