#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/attention.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesInHead = 8;

Grid grid_for_heads(int64_t count) { return {blocks(ceil_div(count * kLanesInHead, kThreads)), kThreads}; }

__device__ int64_t my_head_index() { return (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanesInHead; }

struct Bytes {
  uint8_t* data;
  int64_t count;

  explicit Bytes(const Tensor& tensor) : data(tensor.data<uint8_t>()), count(tensor.bytes()) {}

  __device__ void fill_with_nan() const {
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) data[i] = 0xff;
  }
};

// One block, in which each thread has a run of sequences. Unless the starts rise from zero to `rows`, there
// are no tiles and the results are NaN.
__global__ void list_tiles(const int32_t* starts, int sequences, int rows, Tile* tiles, int32_t* tile_count,
                           Bytes first_result, Bytes second_result, Bytes third_result) {
  begin_kernel();
  const int run = ceil_div(sequences, blockDim.x);
  const int first = min(threadIdx.x * run, sequences);
  const int end = min(first + run, sequences);
  int mine = 0;
  int faults = starts[0] != 0 || starts[sequences] != rows;
  for (int i = first; i < end && faults == 0; ++i) {
    faults = starts[i] < 0 || starts[i] > starts[i + 1] || starts[i + 1] > rows;
    if (faults == 0) mine += ceil_div(starts[i + 1] - starts[i], Tile::kRows);
  }
  if (block_reduce(faults, Sum{}) > 0) {
    for (const Bytes& result : {first_result, second_result, third_result}) result.fill_with_nan();
    if (threadIdx.x == 0) *tile_count = 0;
    return;
  }

  int index = block_prefix_sum(mine) - mine;
  for (int i = first; i < end; ++i) {
    const int length = starts[i + 1] - starts[i];
    for (int done = round_up(length, Tile::kRows) - Tile::kRows; done >= 0; done -= Tile::kRows)
      tiles[index++] = {starts[i] + done, min(length - done, Tile::kRows), done, length};
  }
  if (threadIdx.x == blockDim.x - 1) *tile_count = index;
}

template <class T, int N>
__global__ void copy_shown_rows(HeadView<T> source, const uint8_t* key_mask, int64_t count, int heads,
                                int dim, T* target) {
  begin_kernel();
  const int64_t index = my_head_index();
  if (index >= count) return;
  const int row = index / heads;
  for (int d = threadIdx.x % kLanesInHead * N; d < dim; d += kLanesInHead * N) {
    *reinterpret_cast<Stored<T, N>*>(target + index * dim + d) =
        key_mask[row] == 0 ? Stored<T, N>{}
                           : *reinterpret_cast<const Stored<T, N>*>(source.at(row, index % heads) + d);
  }
}

template <class T, int N>
__global__ void find_statistics(AttentionGradOperands<T> op) {
  begin_kernel();
  const int64_t index = my_head_index();
  const bool exists = index < op.out.rows * op.heads.query;
  const int dim = op.heads.dim;
  float delta = 0;
  for (int d = threadIdx.x % kLanesInHead * N; exists && d < dim; d += kLanesInHead * N)
    delta = add_dot(delta, load<N>(op.d_out.data + index * dim + d), load<N>(op.out.data + index * dim + d));
  delta = wave_reduce<kLanesInHead>(delta, Sum{});
  if (exists && threadIdx.x % kLanesInHead == 0)
    op.statistics[index % op.heads.query][index / op.heads.query] = {op.log_sums.data[index], delta};
}

// The same rows, from some column on.
Tensor from_column(Tensor matrix, int64_t column) {
  matrix.offset += column * size_of(matrix.dtype);
  return matrix;
}

HeadTensor heads_of(const Tensor& matrix, int32_t heads, int32_t dim, int64_t length) {
  return {matrix, {length, length * matrix.cols, matrix.cols, dim}, matrix.rows, heads, dim};
}

// A weight of zero does not remove a NaN from a product.
HeadTensor without_hidden_rows(Steps& steps, const Device& device, const HeadTensor& source,
                               const Tensor& key_mask) {
  const Tensor copy = steps.scratch(source.tensor.dtype, source.rows, source.heads * source.dim);
  const int64_t count = source.rows * source.heads;
  steps.add(for_packing<Dtypes::library>(copy.dtype, source.dim, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("copy_shown_rows", device, copy_shown_rows<T, N>, grid_for_heads(count), source,
                       key_mask, count, source.heads, source.dim, copy);
  }));
  return heads_of(copy, source.heads, source.dim, source.layout.length);
}

AttentionProblem pose(Steps& steps, const Device& device, const Attend& op,
                      const std::array<Tensor, 3>& results) {
  const auto given = [&](const Tensor& tensor, const HeadLayout& layout, int32_t heads) -> HeadTensor {
    const int64_t batch = op.starts ? 1 : op.sequences;
    if (!layout) return heads_of(tensor, heads, op.heads.dim, tensor.rows / batch);
    return {tensor, layout, batch * layout.length, heads, op.heads.dim};
  };
  AttentionProblem problem{.q = given(op.q, op.q_layout, op.heads.query),
                           .k = given(op.k, op.k_layout, op.heads.kv),
                           .v = given(op.v, op.v_layout, op.heads.kv),
                           .key_mask = op.key_mask,
                           .sinks = op.sinks,
                           .out = op.out,
                           .log_sums = op.log_sums,
                           .sequences = op.sequences,
                           .heads = op.heads,
                           .scale = op.scale,
                           .causal = op.causal,
                           .window = op.window};
  if (op.key_mask) {
    problem.k = without_hidden_rows(steps, device, problem.k, op.key_mask);
    problem.v = without_hidden_rows(steps, device, problem.v, op.key_mask);
  }
  if (op.starts) {
    const int64_t rows = op.queries();
    problem.tiles = steps.scratch(DType::i32, rows / Tile::kRows + op.sequences, kWordsIn<Tile>);
    problem.tile_count = steps.scratch(DType::i32, 1, 1);
    steps.add(bind_kernel("list_tiles", device, list_tiles, {blocks(1), threads_for(op.sequences)}, op.starts,
                          op.sequences, rows, problem.tiles, problem.tile_count, results[0], results[1],
                          results[2]));
  }
  return problem;
}

AttentionProblem gradient_of(AttentionProblem problem, Steps& steps, const Tensor& d_out, const Tensor& d_q,
                             const Tensor& d_k, const Tensor& d_v) {
  problem.d_out = heads_of(d_out, problem.heads.query, problem.heads.dim, problem.q.layout.length);
  problem.d_q = d_q;
  problem.d_k = d_k;
  problem.d_v = d_v;
  problem.statistics = steps.scratch(DType::i32, problem.heads.query * d_out.rows, kWordsIn<QueryStatistic>);
  return problem;
}

}  // namespace

AttentionProblem problem_of(const Attention& op) {
  const Heads& heads = op.heads;
  const auto kv_from = [&](int64_t column) {
    return op.cache ? HeadTensor{} : heads_of(from_column(op.qkv, column), heads.kv, heads.dim, op.qkv.rows);
  };
  return {.q = heads_of(op.qkv, heads.query, heads.dim, op.qkv.rows),
          .k = kv_from(heads.q_width()),
          .v = kv_from(heads.q_width() + heads.kv_width()),
          .cache = op.cache,
          .page_table = op.page_table,
          .sinks = op.sinks,
          .out = op.out,
          .log_sums = op.log_sums,
          .tiles = op.tiles,
          .tile_count = op.tile_count,
          .is_decoding = op.is_decoding(),
          .heads = heads,
          .scale = op.scale,
          .window = op.window};
}

AttentionProblem problem_of(Steps& steps, const Device&, const AttentionGrad& op) {
  const Attention forward{.qkv = op.qkv,
                          .tiles = op.tiles,
                          .tile_count = op.tile_count,
                          .out = op.out,
                          .log_sums = op.log_sums,
                          .heads = op.heads,
                          .scale = op.scale,
                          .window = op.window};
  const Tensor d_kv = from_column(op.d_qkv, op.heads.q_width());
  return gradient_of(problem_of(forward), steps, op.d_out, op.d_qkv, d_kv,
                     from_column(d_kv, op.heads.kv_width()));
}

AttentionProblem problem_of(Steps& steps, const Device& device, const Attend& op) {
  return pose(steps, device, op, {op.out, op.log_sums});
}

AttentionProblem problem_of(Steps& steps, const Device& device, const AttendGrad& op) {
  return gradient_of(pose(steps, device, op.forward, {op.d_q, op.d_k, op.d_v}), steps, op.d_out, op.d_q,
                     op.d_k, op.d_v);
}

void add_query_statistics(Steps& steps, const Device& device, const AttentionProblem& problem) {
  const auto bind = [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("query_statistics", device, find_statistics<T, N>,
                       grid_for_heads(problem.log_sums.count()), problem);
  };
  steps.add(for_packing<Dtypes::library>(problem.out.dtype, problem.heads.dim, bind));
}

}  // namespace tonic::gpu
