// What the op cases, which compare whole rows of random values, would miss.

#include <cmath>
#include <numeric>

#include "ops/pool.h"
#include "support/devices.h"
#include "support/expect_error.h"

namespace tonic {
namespace {

class CpuKernels : public testing::TestWithParam<CpuIsa> {
 protected:
  void run(const Op& op) {
    check(op);
    const Kernel kernel = backend_->prepare(op);
    kernel.launch(backend_->allocate(kernel.workspace_bytes).get());
  }

  std::unique_ptr<Backend> backend_ = open_cpu_backend(3, GetParam());
  Pool pool_{*backend_};
};

TEST_P(CpuKernels, WidenEveryFiniteFp8Exactly) {
  std::vector<Fp8> codes;
  for (int bits = 0; bits < 256; ++bits) {
    if ((bits & 0x7f) != 0x7f) codes.push_back(std::bit_cast<Fp8>(static_cast<uint8_t>(bits)));
  }
  const int64_t outputs = std::ssize(codes) / 2;
  constexpr int64_t kRows = 50;
  const Linear all{
      .x = pool_.add(DType::bf16, kRows, 2),
      .weight = {pool_.add_packed(DType::fp8, outputs, 2), kFp8WeightOnly, pool_.add(DType::f32, outputs, 1)},
      .out = pool_.add(DType::bf16, kRows, outputs)};
  pool_.allocate();
  backend_->upload(all.weight, codes.data());
  std::fill_n(all.weight.scales.data<float>(), outputs, 1.0F);
  for (int64_t row = 0; row < kRows; ++row) all.x.data<Bf16>()[2 * row + row % 2] = Bf16(1);

  for (const int64_t rows : {int64_t{2}, kRows}) {
    run(Linear{all.x.slice(0, rows), all.weight, all.out.slice(0, rows)});
    for (int64_t i = 0; i < std::ssize(codes); ++i) {
      const Bf16 widened = all.out.data<Bf16>()[i % 2 * outputs + i / 2];
      EXPECT_EQ(static_cast<float>(widened), static_cast<float>(codes[i])) << rows << " rows";
    }
  }
}

TEST_P(CpuKernels, KeepSiluAccurateAcrossItsRange) {
  constexpr int64_t kWidth = 20001;
  const Glu op{pool_.add(DType::f32, 1, 2 * kWidth), pool_.add(DType::f32, 1, kWidth)};
  pool_.allocate();
  auto* gates = op.gate_up.data<float>();
  for (int64_t i = 0; i < kWidth; ++i) gates[i] = static_cast<float>(i) / 50 - 200;
  std::fill_n(gates + kWidth, kWidth, 1.0F);

  run(op);
  for (int64_t i = 0; i < kWidth; ++i) {
    const double silu = gates[i] / (1 + std::exp(-double{gates[i]}));
    ASSERT_NEAR(op.out.data<float>()[i], silu, std::abs(silu) * 0x1p-21 + 1e-35) << "at " << gates[i];
  }
}

TEST_P(CpuKernels, PackRowsThatArriveInPiecesAcrossPanels) {
  constexpr int64_t kRows = 45;
  constexpr int64_t kCols = 7;
  const Gather op{.table = pool_.add_packed(DType::bf16, kRows, kCols),
                  .indices = pool_.add(DType::i32, kRows, 1),
                  .out = pool_.add(DType::bf16, kRows, kCols)};
  pool_.allocate();
  std::iota(op.indices.data<int32_t>(), op.indices.data<int32_t>() + kRows, 0);
  std::vector<uint16_t> bits(kRows * kCols);
  std::iota(bits.begin(), bits.end(), 1);
  for (const auto& [first, rows] : {std::pair{21, 24}, {0, 5}, {5, 16}}) {
    backend_->upload_rows(op.table, first, rows, &bits[first * kCols]);
  }

  run(op);
  EXPECT_TRUE(std::equal(bits.begin(), bits.end(), op.out.data<uint16_t>()));
}

TEST_P(CpuKernels, RefuseFloat64) {
  const Tensor x = Tensor::unplaced(DType::f64, 2, 3);
  EXPECT_ERROR(backend_->prepare(Add{x, x, x}), "add: the CPU has no kernel for f64 activations");
}

INSTANTIATE_TEST_SUITE_P(, CpuKernels, testing::ValuesIn(supported_cpu_isas()),
                         [](const auto& isa) { return std::string(name_of(isa.param)); });

}  // namespace
}  // namespace tonic
