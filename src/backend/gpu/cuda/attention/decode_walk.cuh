#pragma once

// Decode attention in which one thread block walks all of a query's key blocks, with its barrier between the
// stages. See decode.cuh.

#include "backend/gpu/cuda/attention/decode.cuh"

namespace tonic::gpu::decoding {

template <int kBlock>
constexpr int kScorers = kBlock / kRunKeys;
constexpr int kMixers = 4;

template <class T, int kDim, int kBlock>
struct WalkLayout {
  RunRows<T, kDim> keys[kSpareStages<T, kDim, kBlock> + 1][kScorers<kBlock>];
  RunRows<T, kDim> values[kSpareStages<T, kDim, kBlock> + 2][kScorers<kBlock>];

  // For even and odd blocks.
  std::byte weights[2][kScorers<kBlock> * RunWeights::bytes_of_run(kRows)];
  float largest[2][kScorers<kBlock>][kRows];
  BlockStep steps[2];
};

// For both kinds of warp, from their own places in the code.
__device__ __forceinline__ void next_stage() {
  __syncwarp();
  asm volatile("barrier.sync.aligned 0;" ::: "memory");
}

// The scoring warps also do all the copying. Their commits alternate between keys and values.
template <class T, int kDim, int kBlock>
__device__ __forceinline__ void score_and_weigh(WalkLayout<T, kDim, kBlock>& shared, const Operands<T>& op,
                                                const Query& query) {
  constexpr unsigned kSpare = kSpareStages<T, kDim, kBlock>;
  const unsigned count = query.end_block(kBlock) - query.first_block(kBlock);
  const auto first_key_in = [&](int block) {
    return (query.first_block(kBlock) + block) * kBlock + wave_index() * kRunKeys;
  };
  const auto keys_of = [&](unsigned block) -> auto& {
    return shared.keys[block % (kSpare + 1)][wave_index()];
  };
  const auto values_of = [&](unsigned block) -> auto& {
    return shared.values[block % (kSpare + 2)][wave_index()];
  };
  RowStream<T, kDim, kBlock> keys(op, query, query.kv_head, first_key_in(0));
  RowStream<T, kDim, kBlock> values(op, query, op.heads.kv + query.kv_head, first_key_in(0));
  const auto copy_keys = [&](unsigned block) {
    if (block < count) keys.start_copy(keys_of(block));
    commit_small_copies();
  };
  const auto copy_values = [&](unsigned block) {
    if (block < count) values.start_copy(values_of(block));
    commit_small_copies();
  };

  // The first blocks are copied while this step's projection is still running.
  if (!query.is_settled) wait_for_earlier_kernels();
#pragma unroll 1
  for (int block = 0; block <= kSpare; ++block) {
    copy_keys(block);
    copy_values(block);
  }
  wait_for_earlier_kernels();
  const auto left = load_query<T, kDim>(op, query);
  if (count <= kSpare + 1 && query.ends_in_run(first_key_in(count - 1))) {
    const auto key = keys.load_newest();
    const auto value = values.load_newest();
    await_small_copies<0>();
    keys.put_newest(keys_of(count - 1), key);
    values.put_newest(values_of(count - 1), value);
  }

  OnlineSoftmax<1> softmax(op.scale);
  float largest = kLowestScore;
  for (unsigned block = 0; block < count; ++block) {
    await_small_copies<2 * kSpare + 1>();
    __syncwarp();
    auto scores = score_run(left, keys_of(block));
    __syncwarp();
    copy_keys(block + kSpare + 1);
    const float own = largest_seen(scores, query, first_key_in(block));
    if (Scores::col(0) == 0) shared.largest[block % 2][wave_index()][Scores::row(0)] = own;
    if (block > 0) await_small_copies<2 * kSpare + 1>();
    next_stage();

    copy_values(block > 0 ? block + kSpare : count);
    for (const auto& run : shared.largest[block % 2]) largest = fmaxf(largest, run[Scores::row(0)]);
    const LaneWeights weights(softmax, scores.values[0], largest);
    const RunWeights published = RunWeights(shared.weights[block % 2], kRows).from(wave_index());
    published.my_pairs() = weights.pairs;
    published.my_sum() = weights.sum;
    if (wave_index() == 0) shared.steps[block % 2].take(softmax, largest);
  }
  await_small_copies<0>();
  next_stage();
}

template <class T, int kDim, int kBlock>
__device__ __forceinline__ void mix(WalkLayout<T, kDim, kBlock>& shared, const Operands<T>& op,
                                    const Query& query) {
  const int first_column = (wave_index() - kScorers<kBlock>)*(kDim / kMixers);
  wait_for_earlier_kernels();
  const float sink = op.sink(query.head);
  OnlineSoftmax<1> softmax(op.scale);
  WarpTile<kDim / kMixers, kRows> mixed{};
  next_stage();
  for (unsigned block = 0; block < query.end_block(kBlock) - query.first_block(kBlock); ++block) {
    next_stage();
    mix_block<T>(mixed, softmax, shared.steps[block % 2], {shared.weights[block % 2], kRows},
                 shared.values[block % std::size(shared.values)], first_column);
  }
  write_output(op, query, softmax, mixed, sink, first_column);
}

// The smaller SMs have shared memory for only one thread block of wide heads, so it may use all their
// registers.
template <class T, int kDim, int kBlock>
__global__ void __launch_bounds__((kScorers<kBlock> + kMixers) * kWave,
                                  kDim > 128 ? kResidentLargestBlocks : 2)
    decode_attention(const __grid_constant__ Operands<T> op) {
  auto& shared = shared_memory<WalkLayout<T, kDim, kBlock>>();
  admit_next_kernel(op);
  for_my_queries(op, blockIdx.x, [&](const Query& query) {
    wave_index() < kScorers<kBlock> ? score_and_weigh(shared, op, query) : mix(shared, op, query);
    next_stage();
  });
}

template <int kMostKeys, int... kDims>
Kernel prepare_walk(const Device& device, const Attention& op) {
  return for_cache<kDims...>(op, [&]<class T>(T, auto dim) {
    constexpr int kBlock = keys_in_block(kMostKeys, dim());
    const auto kernel = decode_attention<T, dim(), kBlock>;
    const Grid grid{grid_of(op, 1), (kScorers<kBlock> + kMixers) * kWave,
                    sizeof(WalkLayout<T, dim(), kBlock>)};
    leave_shared_for_others(kernel);
    return bind_kernel("decode_attention", device, kernel, grid, op);
  });
}

}  // namespace tonic::gpu::decoding
