#include "check/rig.h"

#include <algorithm>
#include <map>

#include "check/values.h"
#include "core/sizes.h"

namespace tonic {
namespace {

constexpr int64_t kGuardBytes = 4 * Backend::kAlignment;
constexpr uint8_t kPoison = 0xff;  // NaN in every floating-point dtype.

// What sums of a few thousand floats and a fast exponential may cost, and half a unit in the last place
// of bf16 and of f16.
constexpr double kFloatError = 1e-5;
constexpr double kBf16Error = 0x1p-8;
constexpr double kF16Error = 0x1p-11;

Tensor raw_bytes(std::byte* address, int64_t bytes) {
  return {.storage = std::make_shared<Storage>(Storage{bytes, address}),
          .dtype = DType::u8,
          .rows = 1,
          .cols = bytes};
}

}  // namespace

std::byte* Rig::guarded(int64_t bytes, bool poison_inside) {
  std::byte* inside = memory_.emplace_back(backend_.allocate(bytes + 2 * kGuardBytes)).get() + kGuardBytes;
  const std::vector<uint8_t> poison(std::max(bytes, kGuardBytes), kPoison);
  for (std::byte* band : {inside - kGuardBytes, inside + bytes}) {
    backend_.upload(guard_bands_.emplace_back(raw_bytes(band, kGuardBytes), inside).first, poison.data());
  }
  if (poison_inside) backend_.upload(raw_bytes(inside, bytes), poison.data());
  return inside;
}

Tensor Rig::poisoned(DType dtype, int64_t rows, int64_t cols) {
  Tensor tensor = Tensor::unplaced(dtype, rows, cols);
  tensor.storage->address = guarded(tensor.bytes(), true);
  return tensor;
}

Tensor Rig::given(DType dtype, int64_t rows, const std::vector<double>& values, int64_t packing) {
  Tensor tensor = Tensor::unplaced(dtype, rows, std::ssize(values) / rows);
  tensor.packed = packing != kRowMajor;
  tensor.matrices = std::max(packing, kPacked);
  if (tensor.packed) tensor.storage->bytes = backend_.packed_bytes(tensor);
  tensor.storage->address = guarded(tensor.storage->bytes, false);

  // In two parts, as fused weights are loaded.
  std::vector<std::byte> stored(tensor.bytes());
  convert(values.data(), DType::f64, stored.data(), dtype, tensor.count());
  const int64_t split = rows / 3;
  backend_.upload_rows(tensor, split, rows - split, &stored[split * tensor.row_bytes()]);
  backend_.upload_rows(tensor, 0, split, stored.data());
  return tensor;
}

std::vector<double> Rig::draw(DType precision, int64_t count, double deviation, double mean) {
  const Random random(draws_++);
  std::vector<double> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = mean + deviation * random.bell(i);
  std::vector<std::byte> rounded(count * size_of(precision));
  convert(values.data(), DType::f64, rounded.data(), precision, count);
  convert(rounded.data(), precision, values.data(), DType::f64, count);
  return values;
}

Tensor Rig::activations(int64_t rows, int64_t cols, double deviation, double mean) {
  return given(dtype_, rows, draw(precision_, rows * cols, deviation, mean));
}

EncodedTensor Rig::weight(int64_t rows, int64_t cols, int64_t packing, const Encoding& encoding) {
  if (encoding.is_plain()) return given(dtype_, rows, draw(precision_, rows * cols, 0.05, 0), packing);
  if (encoding.is_integer() || encoding == kMxfp4) return rounded_weight(rows, cols, packing, encoding);
  const Tensor codes = fp8_codes(rows, cols, packing);
  if (!encoding.is_grouped()) return {codes, encoding, floats(DType::f32, rows, 1, 2e-5, 2e-4)};

  const int64_t groups = encoding.scale_cols(cols);
  std::vector<double> scales = draw(DType::f32, rows * groups, 4e-5, 2e-4);
  for (int64_t i = 0; i < rows * groups; ++i)
    scales[i] = scales[i - i / groups % encoding.group_rows * groups];
  return {codes, encoding, given(DType::f32, rows, scales, packing)};
}

// Rows lean to one side or the other, so that offsets matter.
EncodedTensor Rig::rounded_weight(int64_t rows, int64_t cols, int64_t packing, const Encoding& encoding) {
  const std::vector<double> drawn = draw(DType::f32, rows * cols, 0.05, 0);
  const auto stored = [&](DType dtype, int64_t width, const std::vector<std::byte>& bytes) {
    std::vector<double> values(rows * width);
    convert(bytes.data(), dtype, values.data(), DType::f64, rows * width);
    return given(dtype, rows, values, packing);
  };
  const int64_t code_bytes = encoding.code_bytes(cols);
  std::vector<std::byte> codes(rows * code_bytes);
  std::vector<std::byte> scales(rows * encoding.scale_bytes(cols));
  std::vector<float> values(cols);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col)
      values[col] = static_cast<float>(drawn[row * cols + col] * (1 + col / 16 % 3) + (row % 3 - 1) * 0.03);
    encoding.encode(values.data(), cols, &codes[row * code_bytes], &scales[row * encoding.scale_bytes(cols)]);
  }
  return {stored(encoding.code_type(), encoding.code_cols(cols), codes), encoding,
          stored(encoding.scale_type(), encoding.scale_cols(cols), scales)};
}

EncodedTensor Rig::input_for(const EncodedTensor& weight, const Tensor& x) {
  if (!multiplies_in_fp8(weight.encoding)) return x;
  return emit(Quantize{x, program_.temporary(DType::fp8, x.rows, x.cols),
                       program_.temporary(DType::f32, x.rows, 1)})
      .result();
}

Tensor Rig::fp8_codes(int64_t rows, int64_t cols, int64_t packing) {
  // Every third row is so small that it is mostly subnormal.
  std::vector<double> values = draw(DType::f32, rows * cols, 140, 0);
  for (int64_t i = 0; i < rows * cols; ++i) values[i] *= i / cols % 3 == 2 ? 0x1p-14 : 1;
  return given(DType::fp8, rows, values, packing);
}

Tensor Rig::floats(DType dtype, int64_t rows, int64_t cols, double deviation, double mean) {
  return given(dtype, rows, draw(DType::f32, rows * cols, deviation, mean));
}

std::vector<double> Rig::random_ids(int64_t count, int64_t bound) {
  const Random random(draws_++);
  std::vector<double> ids(count);
  for (int64_t i = 0; i < count; ++i) ids[i] = static_cast<double>(random.below(i, bound));
  return ids;
}

BatchInputs Rig::batch(const std::vector<Piece>& pieces) {
  int64_t rows = 0;
  int64_t pages = 0;
  int64_t longest = 0;
  for (const Piece& piece : pieces) {
    rows += std::ssize(piece.tokens);
    pages = std::max(pages, std::ssize(piece.pages));
    longest = std::max(longest, std::ssize(piece.tokens));
  }
  Pool& pool = pools_.emplace_back(backend_);
  Batch batch = pages == 0 ? Batch(pool, rows, {.spans = true})
                           : Batch(pool, rows, std::ssize(pieces), pages * kPageTokens, {.has_states = true});
  pool.allocate();
  batch.upload(backend_, pieces, rows);
  if (pages == 0 || longest > kMostQueries) return batch.inputs(rows, std::ssize(pieces));
  return batch.inputs(rows, std::ssize(pieces), longest == 1 ? StepKind::decode : StepKind::verify, longest);
}

Tensor Rig::expect(const std::string& name, const Tensor& tensor, int roundings, DType rounded_to) {
  const double rounding_error = rounded_to == DType::bf16  ? kBf16Error
                                : rounded_to == DType::f16 ? kF16Error
                                                           : 0;
  expected_.emplace_back(tensor, Result{name, tensor.cols, kFloatError + roundings * rounding_error});
  return tensor;
}

Tensor Rig::expect_exactly(const std::string& name, const Tensor& tensor) {
  expected_.emplace_back(tensor, Result{name, tensor.cols, 0});
  return tensor;
}

std::vector<Rig::Result> Rig::run(Fusion fusion) {
  Executable executable(backend_, program_, BufferReuse::off, fusion);
  executable.bind(guarded(executable.arena_bytes(), true));
  executable.run();

  std::map<const std::byte*, Kernel> writers;
  for (const Executable::Step& step : executable.steps()) {
    kernels_.push_back({.name = step.kernel.name, .family = step.kernel.family});
    for_each_operand(step.op, [&](const Tensor& tensor) {
      if (tensor) writers.emplace(tensor.storage->address, kernels_.back());
    });
  }
  std::vector<uint8_t> band(kGuardBytes);
  for (const auto& [guard, inside] : guard_bands_) {
    backend_.download(guard, band.data());
    if (std::ranges::count(band, kPoison) != kGuardBytes)
      throw StrayWrite(writers.contains(inside) ? writers[inside] : kernels_.back());
  }
  std::vector<Result> results;
  for (const auto& [tensor, result] : expected_) {
    results.emplace_back(result).values = values_of(backend_, tensor);
    results.back().writer = writers[tensor.storage->address];
  }
  return results;
}

std::vector<Encoding> integer_encodings() {
  using enum Encoding::Codes;
  return {kInt4,
          integer_encoding(int4, 32, /*has_offsets=*/true),
          kInt5,
          kInt6,
          integer_encoding(int8, 32),
          integer_encoding(int8, 16, /*has_offsets=*/true),
          kIq4,
          kFp4};
}

std::string label_of(const Encoding& encoding) {
  if (encoding.is_plain()) return "plain";
  std::string label(encoding.name());
  std::ranges::replace(label, '-', '_');
  return encoding.has_offsets ? label + "_offsets" : label;
}

std::vector<Encoding> dense_encodings(bool whole_blocks) {
  return {{},
          kFp8ByRow,
          kFp8WeightOnly,
          whole_blocks ? kFp8ByBlock : Encoding{Encoding::Codes::fp8, 1, kFp8Block}};
}

}  // namespace tonic
