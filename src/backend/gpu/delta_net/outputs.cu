// A DeltaNet's gated norm, and its gradient. A wave takes one head of one token. Sums run along a lane's
// quads, and then up wave_reduce's tree.

#include "backend/gpu/delta_net/operands.cuh"
#include "backend/gpu/kernels/column_sums.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kQuads = kMaxValueDim / kWaveElements;

// Calls visit(index, first element, count) for each of a lane's quads that any lane of its wave has.
template <class Visit>
__device__ __forceinline__ void for_my_quads(int width, Visit visit) {
#pragma unroll
  for (int index = 0; index < kQuads; ++index) {
    const int first = index * kWaveElements + lane_index() * kQuad;
    if (index * kWaveElements < width) visit(index, first < width ? first : 0, width - first);
  }
}

template <class T, bool kAligned>
struct HeadOutput {
  int row;
  int first;        // In a row of values.
  int gate_column;  // In a row of the projection.
  Quad standardised[kQuads] = {};
  Quad gates[kQuads] = {};
  float factor;

  __device__ __forceinline__ HeadOutput(const DeltaOperands<T>& op, unsigned item, float eps)
      : row(item / op.heads.value),
        first(item % op.heads.value * op.heads.value_dim),
        gate_column(op.heads.column_of(op.heads.convolved_width() + first)) {
    float squares = 0;
    for_my_quads(op.heads.value_dim, [&](int i, int at, int count) {
      gates[i] = load_quad<kAligned>(op.projected[row] + gate_column + at, count);
      standardised[i] = load_quad<kAligned>(op.mixed[row] + first + at, count);
      squares = add_dot(squares, standardised[i], standardised[i]);
    });
    factor = rsqrtf(wave_reduce(squares, Sum{}) / op.heads.value_dim + eps);
    for_my_quads(op.heads.value_dim, [&](int i, int, int) { standardised[i] = standardised[i] * factor; });
  }
};

template <class T, class Visit>
__device__ __forceinline__ void for_my_heads(const DeltaOperands<T>& op, Visit visit) {
  const unsigned items = op.mixed.rows * op.heads.value;
#pragma unroll 1
  for (unsigned item = blockIdx.x * kStageWaves + uniform_wave_index(); item < items;
       item += gridDim.x * kStageWaves)
    visit(item);
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kStageThreads)
    delta_outputs(const DeltaOperands<T> op, const T* gain, Matrix<T> out, float eps) {
  begin_kernel();
  for_my_heads(op, [&](unsigned item) {
    const HeadOutput<T, kAligned> head(op, item, eps);
    for_my_quads(op.heads.value_dim, [&](int i, int at, int count) {
      const Quad normed = head.standardised[i] * load_quad<kAligned>(gain + at, count);
      store_quad<kAligned>(out[head.row] + head.first + at, normed * silu(head.gates[i]), count);
    });
  });
}

// Each wave leaves a row of partials for the gain.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kStageThreads)
    delta_outputs_grad(const DeltaOperands<T> op, const T* gain, Matrix<T> d_out, Matrix<T> d_projected,
                       float* partials, float eps) {
  begin_kernel();
  const int width = op.heads.value_dim;
  Quad d_gain[kQuads] = {};
  for_my_heads(op, [&](unsigned item) {
    Quad gradient[kQuads] = {};
    for_my_quads(width, [&](int i, int at, int count) {
      gradient[i] = load_quad<kAligned>(d_out.data + int64_t{item} * width + at, count);
    });
    const HeadOutput<T, kAligned> head(op, item, eps);
    float along_x = 0;
    for_my_quads(width, [&](int i, int at, int count) {
      const Quad gains = load_quad<kAligned>(gain + at, count);
      store_quad<kAligned>(d_projected[head.row] + head.gate_column + at,
                           gradient[i] * head.standardised[i] * gains * silu_slope(head.gates[i]), count);
      const Quad d_normed = gradient[i] * silu(head.gates[i]);
      d_gain[i] = d_gain[i] + d_normed * head.standardised[i];
      gradient[i] = d_normed * gains;
      along_x = add_dot(along_x, gradient[i], head.standardised[i]);
    });
    along_x = wave_reduce(along_x, Sum{}) / width;
    for_my_quads(width, [&](int i, int at, int count) {
      store_quad<kAligned>(op.d_mixed[head.row] + head.first + at,
                           (gradient[i] - head.standardised[i] * along_x) * head.factor, count);
    });
  });
  float* sums = partials + (blockIdx.x * kStageWaves + wave_index()) * width;
  for_my_quads(width, [&](int i, int at, int count) { store_quad<kAligned>(sums + at, d_gain[i], count); });
}

Grid grid_of_heads(const Device& device, const DeltaProblem& problem, int threads_on_each) {
  const int64_t wanted = ceil_div(problem.mixed.rows * problem.op.heads.value, kStageWaves);
  return {blocks(std::min<int64_t>(wanted, device.multiprocessors * threads_on_each / kStageThreads)),
          kStageThreads};
}

}  // namespace

void add_delta_outputs(Steps& steps, const Device& device, const DeltaProblem& problem) {
  const DeltaNet& op = problem.op;
  steps.add(for_quads(op, [&]<class T>(T, auto aligned) {
    return bind_kernel("delta_outputs", device, delta_outputs<T, aligned()>,
                       grid_of_heads(device, problem, 4 * kMaxThreads), problem, op.gain, op.out, op.eps);
  }));
}

void add_delta_outputs_grad(Steps& steps, const Device& device, const DeltaProblem& problem) {
  const DeltaNet& op = problem.op;
  const DeltaNetGrad& grad = problem.grad;
  const Grid grid = grid_of_heads(device, problem, kMaxThreads);
  const Partials partials{grid.blocks.x * kStageWaves, op.gain.cols};
  steps.add(for_quads(op, [&]<class T>(T, auto aligned) {
    return in_turn(partials.bytes(),
                   {bind_kernel("delta_outputs_grad", device, delta_outputs_grad<T, aligned()>, grid, problem,
                                op.gain, grad.d_out, grad.d_projected, Workspace{}, op.eps),
                    add_partials(device, partials, grad.d_gain)});
  }));
}

}  // namespace tonic::gpu
