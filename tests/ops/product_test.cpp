// On a GPU the sizes here reach the large GEMM, with several tiles for each block and ragged edges.

#include "check/equalities.h"
#include "check/judge.h"
#include "support/devices.h"

namespace tonic {
namespace {

class GroupedGemm : public DeviceTest<> {};

TEST_P(GroupedGemm, GivesTheBitsOfDenseGemms) {
  using Offsets = std::vector<double>;
  const bool real_sizes = !backend().info().is_host && dtype() == DType::bf16;
  const Offsets offsets = real_sizes ? Offsets{0, 1, 1, 50, 1300, 1428, 1557, 3000} : Offsets{0, 1, 1, 30};
  const int64_t inputs = real_sizes ? 640 : 32;
  std::vector<Encoding> encodings = dense_encodings(/*whole_blocks=*/real_sizes);
  encodings.insert(encodings.end(), {kInt4, kMxfp4});
  for (const Encoding& encoding : encodings) {
    // The CPU packs encoded weights, and a packed stack has no slices.
    if (backend().info().is_host && !encoding.is_plain()) continue;
    if (!is_real_gpu(backend()) && encoding != kFp8ByRow && !encoding.is_plain())
      continue;  // Slow to emulate.
    SCOPED_TRACE(encoding.is_plain() ? "plain" : encoding.name());
    const int64_t outputs = !real_sizes ? 24 : encoding.is_grouped() ? 2432 : 2312;
    Rig rig(backend(), dtype());
    emit_experts_and_dense(rig, offsets, outputs, inputs, encoding);
    EXPECT_EQ(fault_among_namesakes(rig.run()).what, "");
  }
}

INSTANTIATE_TEST_SUITE_P(, GroupedGemm, on_every_device(), DeviceTestName());

}  // namespace
}  // namespace tonic
