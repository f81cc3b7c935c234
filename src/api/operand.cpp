#include "api/operand.h"

#include <algorithm>

#include "core/error.h"
#include "core/sizes.h"

namespace tonic::api {
namespace {

// In the order of tonic_dtype.
constexpr DType kDTypes[] = {DType::f32, DType::f16, DType::bf16, DType::i32, DType::u8};

std::string describe(DType dtype, const Operand::Sizes& sizes) {
  std::string axes;
  for (const int64_t size : sizes)
    axes += (axes.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  return fmt::format("{}[{}]", name_of(dtype), axes);
}

}  // namespace

Operand::Operand(std::string_view name, const tonic_view& view)
    : name_(name), data_(static_cast<std::byte*>(view.data)) {
  if (view.rank == 0) return;
  require(view.rank > 0 && view.rank <= TONIC_MAX_RANK, "{} has {} axes, and the most is {}", name, view.rank,
          TONIC_MAX_RANK);
  require(view.dtype >= 0 && view.dtype < std::ssize(kDTypes), "{} has the unknown dtype {}", name,
          view.dtype);
  require(view.device == TONIC_CPU, "{} must be on the CPU, but is on {}", name,
          view.device == TONIC_CUDA ? "CUDA" : "an unknown device");
  dtype_ = kDTypes[view.dtype];
  sizes_.assign(view.sizes, view.sizes + view.rank);
  std::copy_backward(view.sizes, view.sizes + view.rank, extents_.end());
  std::copy_backward(view.strides, view.strides + view.rank, strides_.end());

  int64_t dense_stride = 1;
  for (int axis = TONIC_MAX_RANK; axis-- > 0;
       dense_stride = checked_product({dense_stride, extents_[axis]})) {
    require(extents_[axis] >= 0 && strides_[axis] >= 0, "{} has a negative size or stride", name);
    dense_strides_[axis] = dense_stride;
    if (extents_[axis] <= 1) strides_[axis] = dense_stride;  // It is never multiplied by more than zero.
    span_ = checked_sum({span_, checked_product({std::max<int64_t>(extents_[axis] - 1, 0), strides_[axis]})});
  }
  const bool is_aligned = reinterpret_cast<uintptr_t>(data_) % size_of(dtype_) == 0;
  require(count() == 0 || (data_ != nullptr && is_aligned), "{} has a null or misaligned address", name);
}

int64_t Operand::count() const { return extents_[0] * dense_strides_[0]; }

void Operand::reject(std::string_view wanted) const {
  fail("{} must be {}, but is {}", name_, wanted, *this ? describe(dtype_, sizes_) : "absent");
}

const Operand& Operand::activations() const {
  if (!*this || dtype_ == DType::i32 || dtype_ == DType::u8) reject("f32, f16 or bf16");
  return *this;
}

const Operand& Operand::shaped(DType dtype, const Sizes& sizes) const {
  const auto fits = [](int64_t size, int64_t wanted) { return size == wanted || wanted == kAny; };
  if (dtype_ != dtype || !std::ranges::equal(sizes_, sizes, fits)) reject(describe(dtype, sizes));
  return *this;
}

const Operand& Operand::writable() const {
  if (*this && span_ < count()) reject("free of overlaps");
  return *this;
}

std::vector<int32_t> Operand::integers(int64_t least, int64_t most) const {
  std::vector<int32_t> values(count());
  for (int64_t i = 0; i < count(); ++i) {
    int64_t offset = 0;
    for (int axis = 0; axis < TONIC_MAX_RANK; ++axis)
      offset += i / dense_strides_[axis] % extents_[axis] * strides_[axis];
    values[i] = reinterpret_cast<const int32_t*>(data_)[offset];
    require(least <= values[i] && values[i] <= most, "{} must be {} {}, but element {} is {}", name_,
            values[i] < least ? "at least" : "at most", values[i] < least ? least : most, i, values[i]);
  }
  return values;
}

bool Operand::is_row_major() const { return strides_ == dense_strides_; }

Tensor Operand::memory() const {
  Tensor tensor = Tensor::unplaced(dtype_, 1, span_);
  tensor.storage->address = data_;
  return tensor;
}

Relayout Operand::gather_into(const Tensor& dense) const {
  return {memory(), dense.view(0, 1, count()), extents_, strides_, dense_strides_};
}

Relayout Operand::scatter_from(const Tensor& dense) const {
  return {dense.view(0, 1, count()), memory(), extents_, dense_strides_, strides_};
}

}  // namespace tonic::api
