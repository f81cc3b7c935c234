// What is particular to the HIP back end. tests/ops and tests/model have the rest.

#include <cmath>

#include "ops/pool.h"
#include "program/executable.h"
#include "support/devices.h"
#include "support/expect_error.h"
#include "support/tensors.h"

namespace tonic {
namespace {

constexpr int kCodes = 256;

double value_of(int code) { return static_cast<float>(std::bit_cast<Fp8>(static_cast<uint8_t>(code))); }

bool same(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

// Every e4m3fn code must keep its value on a device whose FP8 is e4m3fnuz.
class Fp8Codes : public DeviceTest<> {
 protected:
  // Row c has code c in one column, and zeros in the others.
  void upload_codes(const Tensor& tensor, int column) {
    std::vector<uint8_t> codes(tensor.count());
    for (int code = 0; code < kCodes; ++code) codes[code * tensor.cols + column] = code;
    backend().upload(tensor, codes.data());
  }

  void run(const Program& program) {
    Executable executable(backend(), program);
    const DeviceMemory arena = backend().allocate(executable.arena_bytes());
    executable.bind(arena.get());
    executable.run();
    backend().synchronize();
  }
};

TEST_P(Fp8Codes, AreStoredAsHalvesInFnuzAndComeBack) {
  Pool pool(backend());
  const Tensor codes = pool.add(DType::fp8, kCodes, 1);
  pool.allocate();
  upload_codes(codes, 0);

  Tensor bytes = codes;
  bytes.dtype = DType::u8;
  const std::vector<double> stored = values_of(backend(), bytes);
  const std::vector<double> back = values_of(backend(), codes);
  for (int code = 0; code < kCodes; ++code) {
    const int bits = static_cast<int>(stored[code]);
    const int exponent = bits / 8 % 16;
    const double magnitude = std::ldexp((exponent > 0 ? 1 : 0) + bits % 8 / 8.0, std::max(exponent, 1) - 8);
    const double fnuz = bits == 0x80 ? NAN : bits > 0x80 ? -magnitude : magnitude;
    EXPECT_PRED2(same, 2 * fnuz, value_of(code)) << code;
    EXPECT_PRED2(same, back[code], value_of(code)) << code;
  }
}

// The product of two FP8 values fits even bf16.
TEST_P(Fp8Codes, MultiplyExactlyInEveryPair) {
  Pool pool(backend());
  const Tensor codes = pool.add(DType::fp8, kCodes, 32);
  const Tensor ones = pool.add(DType::f32, kCodes, 1);
  const Tensor out = pool.add(dtype(), kCodes, kCodes);
  pool.allocate();
  upload_codes(codes, 13);
  set_values(backend(), ones, std::vector<double>(kCodes, 1));

  const EncodedTensor encoded{codes, kFp8ByRow, ones};
  for (const int rows : {kCodes, 32}) {  // The tiled kernel, and the skinny one.
    set_values(backend(), out, std::vector<double>(out.count(), 1));
    Program program;
    for (int first = 0; first < kCodes; first += rows)
      program.emit(Linear{encoded.slice(first, rows), encoded, out.slice(first, rows)});
    run(program);
    const std::vector<double> products = values_of(backend(), out);
    for (int i = 0; i < kCodes * kCodes; ++i)
      ASSERT_PRED2(same, products[i], value_of(i / kCodes) * value_of(i % kCodes))
          << i / kCodes << " x " << i % kCodes;
  }
}

// Every finite value, and the ties between them. The largest is Fp8::kMax, so the scale is one.
TEST_P(Fp8Codes, AreRoundedToAsOnTheHost) {
  std::vector<double> values;
  for (int code = 0; code < kCodes; ++code) {
    if (code % 128 < 127) values.push_back(value_of(code));
    if (code % 128 < 126) values.push_back((value_of(code) + value_of(code + 1)) / 2);
  }
  Pool pool(backend());
  const Quantize quantize{pool.add(dtype(), 1, std::ssize(values)),
                          pool.add(DType::fp8, 1, std::ssize(values)), pool.add(DType::f32, 1, 1)};
  pool.allocate();
  set_values(backend(), quantize.x, values);
  Program program;
  program.emit(quantize);
  run(program);

  for (double& value : values) value = static_cast<float>(Fp8(static_cast<float>(value)));
  EXPECT_EQ(values_of(backend(), quantize.out), values);
}

INSTANTIATE_TEST_SUITE_P(, Fp8Codes,
                         testing::Combine(testing::Values("hip"), testing::Values(DType::bf16, DType::f32)),
                         DeviceTestName());

class MfmaGemms : public DeviceTest<> {};

TEST_P(MfmaGemms, RefuseRowsThatTheirOffsetsCannotSpan) {
  const Tensor x = Tensor::unplaced(dtype(), 1, 4 << 20);
  EXPECT_ERROR(backend().prepare(Linear{.x = x, .weight = x, .out = Tensor::unplaced(dtype(), 1, 1)}),
               "rows must be under 8");
}

INSTANTIATE_TEST_SUITE_P(, MfmaGemms, testing::Combine(testing::Values("hip"), testing::Values(DType::bf16)),
                         DeviceTestName());

}  // namespace
}  // namespace tonic
