#include "api/operand.h"

#include <algorithm>

#include "core/error.h"
#include "core/sizes.h"
#include "ops/backend.h"

namespace tonic::api {
namespace {

// In the order of tonic_dtype.
constexpr DType kDTypes[] = {DType::f32, DType::f16, DType::bf16, DType::i32, DType::u8};

// What a GPU's threads move at once.
constexpr int64_t kVectorBytes = 16;

std::string_view place_of(int32_t device) {
  if (device == TONIC_HIP) return "HIP";
  return device == TONIC_CPU ? "the CPU" : device == TONIC_CUDA ? "CUDA" : "an unknown device";
}

std::string describe(DType dtype, const Operand::Sizes& sizes) {
  std::string axes;
  for (const int64_t size : sizes)
    axes += (axes.empty() ? "" : ", ") + (size == kAny ? "any" : std::to_string(size));
  return fmt::format("{}[{}]", name_of(dtype), axes);
}

}  // namespace

Operand::Operand(std::string_view name, const tonic_view& view)
    : name_(name), data_(static_cast<std::byte*>(view.data)), device_(view.device) {
  if (view.rank == 0) return;
  require(view.rank > 0 && view.rank <= TONIC_MAX_RANK, "{} has {} axes, and the most is {}", name, view.rank,
          TONIC_MAX_RANK);
  require(view.dtype >= 0 && view.dtype < std::ssize(kDTypes), "{} has the unknown dtype {}", name,
          view.dtype);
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
  const bool is_on_an_element = reinterpret_cast<uintptr_t>(data_) % size_of(dtype_) == 0;
  require(count() == 0 || (data_ != nullptr && is_on_an_element), "{} has a null or misaligned address",
          name);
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

const Operand& Operand::on(tonic_device_kind device) const {
  require(device_ == device, "{} must be on {}, but is on {}", name_, place_of(device), place_of(device_));
  return *this;
}

const Operand& Operand::writable() const {
  if (*this && span_ < count()) reject("free of overlaps");
  return *this;
}

std::optional<std::vector<int32_t>> Operand::integers(int64_t least, int64_t most) const {
  if (device_ != TONIC_CPU) return std::nullopt;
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

bool Operand::is_aligned() const {
  return device_ == TONIC_CPU || reinterpret_cast<uintptr_t>(data_) % kVectorBytes == 0;
}

bool Operand::is_matrix() const { return strides_ == dense_strides_ && is_aligned(); }

HeadLayout Operand::head_layout() const {
  const auto is_whole_vectors = [&](int64_t elements) {
    return elements > 0 && elements * size_of(dtype_) % kVectorBytes == 0;
  };
  const bool suits =
      !is_matrix() && is_aligned() && strides_[3] == 1 &&
      std::ranges::all_of(std::array{strides_[0], strides_[1], strides_[2], extents_[3]}, is_whole_vectors);
  return suits ? HeadLayout{extents_[1], strides_[0], strides_[1], strides_[2]} : HeadLayout{};
}

std::optional<Operand> Operand::joined_with(const Operand& right) const {
  Operand both = *this;
  both.sizes_.back() = both.extents_.back() = 2 * extents_.back();
  both.span_ += extents_.back();
  for (int axis = 0; axis < TONIC_MAX_RANK - 1; ++axis) {
    both.dense_strides_[axis] *= 2;
    if (extents_[axis] == 1) both.strides_[axis] *= 2;
  }
  const bool follows = right.device_ == device_ && right.strides_ == strides_ &&
                       right.data_ == data_ + extents_.back() * size_of(dtype_);
  return follows && both.is_matrix() ? std::optional(both) : std::nullopt;
}

// Back ends take a Storage to be aligned, and tell a tensor's alignment from its offset.
Tensor Operand::memory() const {
  Tensor tensor = Tensor::unplaced(dtype_, 1, span_);
  tensor.offset = static_cast<int64_t>(reinterpret_cast<uintptr_t>(data_) % Backend::kAlignment);
  *tensor.storage = {tensor.offset + tensor.bytes(), data_ - tensor.offset};
  return tensor;
}

Relayout Operand::gather_into(const Tensor& dense) const {
  return {memory(), dense.view(0, 1, count()), extents_, strides_, dense_strides_};
}

Relayout Operand::scatter_from(const Tensor& dense) const {
  return {dense.view(0, 1, count()), memory(), extents_, dense_strides_, strides_};
}

}  // namespace tonic::api
