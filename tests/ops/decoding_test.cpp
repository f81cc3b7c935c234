// The kernels for a step of few tokens give the bits of those that train and read prompts.

#include "check/equalities.h"
#include "check/judge.h"
#include "core/mxfp4.h"
#include "support/devices.h"

namespace tonic {
namespace {

class Decoding : public DeviceTest<> {};

// A GPU splits the keys of a few sequences across multiprocessors, and gives each of many its own.
TEST_P(Decoding, AttentionGivesTheBitsOfTheTrainingForward) {
  const int length = !backend().info().is_host && dtype() == DType::bf16 ? 4500 : 170;
  for (const Heads& heads :
       {Heads{4, 2, 128}, {11, 1, 64}, {3, 1, 80}, {8, 2, 256}, {2, 1, 208}, {9, 1, 512}}) {
    // Only CUDA has kernels of its own for decoding the other sizes.
    if (heads.dim != 64 && heads.dim != 128 && !is_real_gpu(backend())) continue;
    for (const int window : {0, length * 3 / 10}) {
      for (const DType cache_dtype : {dtype(), DType::fp8}) {
        SCOPED_TRACE(
            fmt::format("dimension {}, window {}, cache in {}", heads.dim, window, name_of(cache_dtype)));
        Rig rig(backend(), dtype());
        emit_attention_steps(rig, heads, window, cache_dtype == DType::fp8, length);
        EXPECT_EQ(fault_among_namesakes(rig.run()).what, "");
      }
    }
  }
}

// More tokens for each expert call for other kernels. Exponents past 128 take another path in the first.
TEST_P(Decoding, Mxfp4ExpertsGiveARowTheSameBitsInAnyBatch) {
  constexpr int64_t kRows = 200;
  constexpr int64_t kOutputs = 2 * 138;
  constexpr int64_t kInputs = 27 * kMxBlock;
  constexpr GluShape kGlu{1.702F, 7, 1};
  for (const double lowest : {115.0, 124.0}) {
    Rig rig(backend(), dtype());
    std::vector<double> exponents = rig.random_ids(2 * kOutputs * kInputs / kMxBlock, 7);
    for (double& exponent : exponents) exponent += lowest;
    const Linear op{.x = rig.activations(kRows, kInputs),
                    .weight = {rig.given(DType::u8, 2 * kOutputs, rig.random_ids(kOutputs * kInputs, 256), 2),
                               kMxfp4, rig.given(DType::u8, 2 * kOutputs, exponents, 2)},
                    .out = rig.output("plain", kRows, kOutputs),
                    .bias = rig.activations(2 * kOutputs, 1),
                    .offsets = rig.given(DType::i32, 3, {0, 1, kRows})};
    rig.emit(Glu{rig.emit(op).out, rig.output("gated", kRows, kOutputs / 2), kGlu});

    // The rows in batches of these sizes in turn. Only the very first goes to the first expert.
    using Sizes = std::vector<int64_t>;
    for (const Sizes& sizes : {Sizes{kRows}, Sizes{1, 8, 30, 50, 111}, Sizes(kRows / 8, 8)}) {
      const Tensor plain = rig.output("plain", kRows, kOutputs);
      const Tensor gated = rig.output("gated", kRows, kOutputs / 2);
      int64_t first = 0;
      for (const int64_t rows : sizes) {
        Linear batch = op;
        batch.x = op.x.slice(first, rows);
        batch.offsets = rig.given(DType::i32, 3, {0, first == 0 ? 1.0 : 0.0, static_cast<double>(rows)});
        batch.out = plain.slice(first, rows);
        rig.emit(batch);
        batch.out = rig.temporary(rows, kOutputs);
        rig.emit(Glu{rig.emit(batch).out, gated.slice(first, rows), kGlu});
        first += rows;
      }
    }
    EXPECT_EQ(fault_among_namesakes(rig.run()).what, "");
  }
}

INSTANTIATE_TEST_SUITE_P(, Decoding, on_every_device(), DeviceTestName());

}  // namespace
}  // namespace tonic
