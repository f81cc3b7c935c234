// The tile vocabulary of backend/gpu/cuda, apart from any real kernel.

#include <random>

#include <gtest/gtest.h>

#include "backend/gpu/cuda/ptx/mma.cuh"
#include "backend/gpu/cuda/ptx/wgmma.cuh"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/open_gpu.h"
#include "ops/pool.h"

namespace tonic::gpu {
namespace {

constexpr int kDim = 128;
constexpr int kBlock = 64;
constexpr int kStreamedRows = 4 * kBlock + 8;  // The channel wraps, and the last block is mostly outside.
constexpr int kBlocks = 5;

using Rows = BoxTile<kBlock, kDim>;

struct Layout {
  RingBuffer<Rows, 1> kept;
  RingBuffer<Rows, 2> streamed;
};

struct BoxPart {
  const Rows& rows;

  __device__ uint32_t address(Place mine, Place step) const {
    return shared_address(&rows.chunk(mine.row + step.row, mine.column + step.column));
  }
};

// round(a b') b, by wgmma and by mma.sync.
__global__ void multiply(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                         Matrix<float> by_wgmma, Matrix<float> by_mma) {
  auto& shared = aligned_shared_memory<Layout>();
  if (threadIdx.x == 0) {
    shared.kept.init(kWarpgroup);
    shared.streamed.init(kWarpgroup);
  }
  __syncthreads();
  if (threadIdx.x == kWarpgroup) {
    const auto fill = [](auto slot, const TensorMap& source, int row) {
      slot.filled.arrive_expecting(sizeof(Rows));
      slot.item.start_copy(source, row, 0, slot.filled);
    };
    fill(shared.kept.reserve(0), a, 0);
    for (int block = 0; block < kBlocks; ++block) fill(shared.streamed.reserve(block), b, block * kBlock);
  }
  if (warpgroup_index() > 0) return;

  const int my_first = 16 * wave_index();
  const Rows& kept = shared.kept.receive(0);
  Fragments<16, kDim> left;
#pragma unroll
  for (int k = 0; k < kDim / 16; ++k)
    load_fragments(left.words[0][k],
                   shared_address(&kept.chunk(my_first + lane_index() % 16, 16 * k + lane_index() / 16 * 8)));

  WarpTile<16, kDim> wide{};
  WarpTile<16, kDim> narrow{};
  for (int block = 0; block < kBlocks; ++block) {
    const Rows& rows = shared.streamed.receive(block);
    WarpTile<16, kBlock> dots;
    begin_wgmma(dots);
    start_dot_rows<Bf16>(dots, kept, rows);
    commit_wgmma();
    await_wgmma<0>(dots);
    Fragments weights(dots);
    begin_wgmma(wide, weights);
    start_mix_rows(wide, weights, rows);
    commit_wgmma();
    await_wgmma<0>(wide, weights);

    const BoxPart chunks{rows};
    mix_rows(narrow, dot_rows<kBlock>(left, chunks), chunks);
    shared.streamed.release(block);
  }
  wide.for_each([&](float sum, int i, int j) { by_wgmma[my_first + wide.row(i)][wide.col(j)] = sum; });
  narrow.for_each([&](float sum, int i, int j) { by_mma[my_first + wide.row(i)][wide.col(j)] = sum; });
}

class Tiles : public testing::Test {
 protected:
  void SetUp() override {
    if (!gpu_present()) GTEST_SKIP() << "there is no NVIDIA GPU";
  }

  template <class Distribution>
  void multiply_draws_of(Distribution distribution) {
    std::mt19937 random(1);
    for (std::vector<Bf16>* values : {&a_, &b_}) {
      for (Bf16& value : *values) value = Bf16(static_cast<float>(distribution(random)));
    }
    const std::unique_ptr<Backend> backend = open_gpu_backend();
    Pool pool(*backend);
    const Tensor a = pool.add(DType::bf16, kBlock, kDim);
    const Tensor b = pool.add(DType::bf16, kStreamedRows, kDim);
    const Tensor by_wgmma = pool.add(DType::f32, kBlock, kDim);
    const Tensor by_mma = pool.add(DType::f32, kBlock, kDim);
    pool.allocate();
    backend->upload(a, a_.data());
    backend->upload(b, b_.data());
    backend->synchronize();
    bind_kernel("multiply", Device{}, multiply,
                {blocks(1), kWarpgroup + kWave, sizeof(Layout) + kBoxAlignment}, Rows::boxes_of(a),
                Rows::boxes_of(b), by_wgmma, by_mma)
        .launch(nullptr);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    backend->download(by_wgmma, by_wgmma_.data());
    backend->download(by_mma, by_mma_.data());
  }

  std::vector<Bf16> a_ = std::vector<Bf16>(kBlock * kDim);
  std::vector<Bf16> b_ = std::vector<Bf16>(kStreamedRows * kDim);
  std::vector<float> by_wgmma_ = std::vector<float>(kBlock * kDim);
  std::vector<float> by_mma_ = by_wgmma_;
};

TEST_F(Tiles, MultiplySmallIntegersExactly_cuda) {
  multiply_draws_of(std::uniform_int_distribution(-1, 1));
  std::vector<float> expected(kBlock * kDim);
  for (int i = 0; i < kBlock; ++i) {
    for (int j = 0; j < kStreamedRows; ++j) {
      float dot = 0;
      for (int d = 0; d < kDim; ++d) dot += float(a_[i * kDim + d]) * float(b_[j * kDim + d]);
      for (int d = 0; d < kDim; ++d) expected[i * kDim + d] += dot * float(b_[j * kDim + d]);
    }
  }
  EXPECT_EQ(by_wgmma_, expected);
  EXPECT_EQ(by_mma_, expected);
}

TEST_F(Tiles, GiveTheSameBitsWithEitherInstruction_cuda) {
  multiply_draws_of(std::normal_distribution<float>());
  EXPECT_NE(by_wgmma_[0], 0);
  EXPECT_EQ(by_wgmma_, by_mma_);
}

}  // namespace
}  // namespace tonic::gpu
