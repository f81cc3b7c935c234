// What only a C caller can reach. tests/e2e/test_torch_ops.py has the arithmetic.

#include <cmath>
#include <vector>

#include <gmock/gmock.h>

#include "tonic/kernels.hpp"

namespace tonic {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::StrEq;

TEST(Api, ACallWithoutAWorkspaceSaysHowMuchAndRunsNothing) {
  const float x[] = {0, 0};
  float out[] = {7, 7};
  tonic_call call{};
  ASSERT_EQ(tonic_open(TONIC_CPU, 2, &call.device), TONIC_OK);
  const auto softmax = [&] {
    return tonic_softmax(&call, view(x, TONIC_F32, {2}), view(out, TONIC_F32, {2}));
  };
  EXPECT_EQ(softmax(), TONIC_NEEDS_WORKSPACE);
  EXPECT_THAT(out, ElementsAre(7, 7));

  std::vector<std::byte> workspace(call.workspace_bytes + 1);
  call.workspace = &workspace[1];  // Any alignment will do.
  EXPECT_EQ(softmax(), TONIC_OK);
  EXPECT_THAT(out, ElementsAre(0.5, 0.5));
  tonic_close(call.device);
}

TEST(Api, StridedGradientsAreWrittenOrAddedToAndTheirGapsLeftAlone) {
  const float x[] = {1, -1};
  const float weight[] = {1, 1};
  const float d_out[] = {3, 5};
  float d_x[] = {9, 9, 9};
  float d_weight[] = {10, 20, 30};
  const auto every_other = [](float* data) {
    tonic_view strided = view(data, TONIC_F32, {2});
    strided.strides[0] = 2;
    return strided;
  };
  Kernels()(tonic_norm_grad, view(d_out, TONIC_F32, {2}), view(x, TONIC_F32, {2}),
            view(weight, TONIC_F32, {2}), 0.0F, false, every_other(d_x), every_other(d_weight), tonic_view{});
  EXPECT_THAT(d_x, ElementsAre(FloatEq(4), 9, FloatEq(4)));
  EXPECT_THAT(d_weight, ElementsAre(FloatEq(13), 20, FloatEq(25)));
}

TEST(Api, UnsoundViewsAreRefusedByName) {
  float data[8] = {};
  const tonic_view sound = view(data, TONIC_F32, {2, 4});
  Kernels kernels;
  const auto expect_refusal = [&](auto spoil, const char* message) {
    tonic_view out = sound;
    spoil(out);
    EXPECT_THAT([&] { kernels(tonic_softmax, sound, out); },
                testing::ThrowsMessage<std::invalid_argument>(StrEq(message)));
  };
  expect_refusal([](tonic_view& out) { out.dtype = TONIC_F16; },
                 "softmax: out must be f32[2, 4], but is f16[2, 4]");
  expect_refusal([](tonic_view& out) { out.dtype = 9; }, "softmax: out has the unknown dtype 9");
  expect_refusal([](tonic_view& out) { out.rank = 0; }, "softmax: out must be f32[2, 4], but is absent");
  expect_refusal([](tonic_view& out) { out.rank = 5; }, "softmax: out has 5 axes, and the most is 4");
  expect_refusal([](tonic_view& out) { out.device = TONIC_CUDA; },
                 "softmax: out must be on the CPU, but is on CUDA");
  expect_refusal([](tonic_view& out) { out.data = nullptr; },
                 "softmax: out has a null or misaligned address");
  expect_refusal([](tonic_view& out) { out.strides[0] = -4; }, "softmax: out has a negative size or stride");
  expect_refusal([](tonic_view& out) { out.strides[0] = 0; },
                 "softmax: out must be free of overlaps, but is f32[2, 4]");
  EXPECT_EQ(tonic_softmax(nullptr, sound, sound), TONIC_INVALID);
}

}  // namespace
}  // namespace tonic
