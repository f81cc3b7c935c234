#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "core/dtype.h"
#include "ops/library.h"
#include "tonic/kernels.h"

namespace tonic::api {

// As a wanted size, it matches any.
constexpr int64_t kAny = -1;

// A caller's view, checked to be sound, with the name that errors give it.
class Operand {
 public:
  using Sizes = std::vector<int64_t>;

  Operand(std::string_view name, const tonic_view& view);

  explicit operator bool() const { return !sizes_.empty(); }
  DType dtype() const { return dtype_; }
  const Sizes& sizes() const { return sizes_; }
  int64_t count() const;

  // These return the operand if it is as they say, and throw if not. An absent one fails them all.
  const Operand& activations() const;
  const Operand& shaped(DType dtype, const Sizes& sizes) const;
  const Operand& like(const Operand& other) const { return shaped(other.dtype_, other.sizes_); }
  const Operand& absent_or_shaped(DType dtype, const Sizes& sizes) const {
    return *this ? shaped(dtype, sizes) : *this;
  }
  const Operand& on(tonic_device_kind device) const;
  const Operand& writable() const;
  [[noreturn]] void reject(std::string_view wanted) const;

  // An i32 operand's values, in row-major order, which must be from `least` to `most`. Those on a GPU are not
  // read, since that would wait for it: its kernels stay in bounds whatever they are.
  std::optional<std::vector<int32_t>> integers(int64_t least, int64_t most) const;

  // Whether kernels can take it where it is: row-major, and on a GPU aligned for their loads.
  bool is_matrix() const;

  // Of a [batch, length, heads, dim] view that is no matrix, if kernels can still read it where it is.
  HeadLayout head_layout() const;

  // The matrix of which this and `right`, which is like it, are the two halves, if there is one.
  std::optional<Operand> joined_with(const Operand& right) const;

  // The memory that the view spans, as one row.
  Tensor memory() const;

  // Copies between the view and a row-major tensor.
  Relayout gather_into(const Tensor& dense) const;
  Relayout scatter_from(const Tensor& dense) const;

 private:
  bool is_aligned() const;

  std::string_view name_;
  std::byte* data_;
  int32_t device_;
  DType dtype_ = DType::f32;
  Sizes sizes_;
  Relayout::Sizes extents_{1, 1, 1, 1};  // The sizes and strides, with ones in front to make four axes.
  Relayout::Sizes strides_{};
  Relayout::Sizes dense_strides_{};
  int64_t span_ = 1;
};

}  // namespace tonic::api
