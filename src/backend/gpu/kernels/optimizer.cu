// The optimizers' passes over flat runs of state, in float or bf16. A thread takes N elements.

#include "backend/gpu/floats.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"
#include "ops/stochastic_rounding.h"

namespace tonic::gpu {
namespace {

constexpr int kThreads = 256;

// Calls build(Packing<T, N>) for the first tensor's dtype. As views into flat buffers, they start anywhere.
template <class Build>
Kernel for_flat(std::initializer_list<Tensor> tensors, const Build& build) {
  int64_t bounds = 0;
  for (const Tensor& tensor : tensors) bounds |= tensor.count() | tensor.offset / size_of(tensor.dtype);
  return for_packing(tensors.begin()->dtype, bounds, build);
}

// Calls build(T) for a direction's dtype, which is bf16 or the state's.
template <class State, class Build>
Kernel for_direction(const Tensor& direction, const Build& build) {
  return direction.dtype == DType::bf16 ? build(Bf16{}) : build(State{});
}

template <int N>
Grid flat_grid(const Tensor& tensor) {
  return {blocks(ceil_div(tensor.count(), kThreads * N)), kThreads};
}

template <int N>
__device__ __forceinline__ int64_t my_first_element() {
  return (int64_t{blockIdx.x} * kThreads + threadIdx.x) * N;
}

template <class From, class To, int N>
__global__ void convert_state(const From* x, To* out, int64_t count) {
  begin_kernel();
  if (const int64_t at = my_first_element<N>(); at < count) store(out + at, load<N>(x + at));
}

template <class T, int N>
__global__ void sum_squares(const T* x, int64_t count, float* partials) {
  begin_kernel();
  float sum = 0;
#pragma unroll 4
  for (int64_t i = my_first_element<N>(); i < count; i += gridDim.x * kThreads * N) {
    const Floats<N> values = load<N>(x + i);
    sum = add_dot(sum, values, values);
  }
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void root_of_sum(const float* partials, int count, float* out) {
  begin_kernel();
  float sum = 0;
  for_my_columns<1>(count, [&](int i) { sum += partials[i]; });
  sum = block_reduce(sum, Sum{});
  if (threadIdx.x == 0) *out = sqrtf(sum);
}

// What the optimizers' ops have in common.
struct Descent {
  const AdamControls* controls;
  const float* gradient_norm;
  int64_t first_draw;

  template <class TypedOp>
  explicit Descent(const TypedOp& op)
      : controls(op.controls.template data<AdamControls>()),
        gradient_norm(op.gradient_norm.template data<float>()),
        first_draw(op.first_draw) {}
};

// One thread's view of the step. It reads the controls before anything is stored.
template <class State, int N>
struct Stepper : AdamControls {
  float norm;
  int64_t at = my_first_element<N>();
  int64_t first_draw;

  __device__ explicit Stepper(const Descent& descent)
      : AdamControls(*descent.controls), norm(*descent.gradient_norm), first_draw(descent.first_draw + at) {}

  __device__ bool is_skipped() const { return !isfinite(norm); }

  __device__ Floats<N> clipped(const State* gradient) const {
    return load<N>(gradient + at) * fminf(1, max_gradient_norm / (norm + 1e-6F));
  }

  __device__ Floats<N> decayed(const State* master, bool decays) const {
    return load<N>(master + at) * (decays ? 1 - learning_rate * weight_decay : 1);
  }

  __device__ void keep(State* state, const Floats<N>& x, StochasticRounding::Part part) const {
    if constexpr (std::is_same_v<State, Bf16>) {
      const Random draws(rounding_seed);
      store(state + at,
            each<N>([&](int i) { return StochasticRounding(draws, first_draw + i)(x[i], part); }));
    } else {
      store(state + at, x);
    }
  }
};

// Products load their weights before their wait, so the two kernels that write weights admit no other early.
template <class State, int N>
__global__ void adamw(Descent descent, State* gradient, State* first, State* second, State* master,
                      Bf16* weight, int64_t count, bool decays) {
  wait_for_earlier_kernels();
  const Stepper<State, N> step(descent);
  if (step.at >= count) return;

  const Floats<N> g = step.clipped(gradient);
  const Floats<N> m = load<N>(first + step.at) * step.beta1 + g * (1 - step.beta1);
  const Floats<N> v = load<N>(second + step.at) * step.beta2 + g * g * (1 - step.beta2);
  const Floats<N> kept = step.decayed(master, decays);
  store(gradient + step.at, Floats<N>{});
  if (step.is_skipped()) return;

  const float rate = step.learning_rate / step.first_correction;
  const float unbias = 1 / step.second_correction;
  const Floats<N> updated =
      each<N>([&](int i) { return kept[i] - rate * m[i] / (sqrtf(v[i] * unbias) + step.eps); });
  step.keep(first, m, StochasticRounding::first);
  step.keep(second, v, StochasticRounding::second);
  step.keep(master, updated, StochasticRounding::master);
  if (weight != nullptr) store(weight + step.at, updated);
}

template <class T, class State, int N>
__global__ void muon_update(Descent descent, const T* direction, State* master, Bf16* weight, int64_t count,
                            float scale, bool decays) {
  wait_for_earlier_kernels();
  const Stepper<State, N> step(descent);
  if (step.at >= count || step.is_skipped()) return;

  const Floats<N> updated =
      step.decayed(master, decays) - load<N>(direction + step.at) * (step.learning_rate * scale);
  step.keep(master, updated, StochasticRounding::master);
  if (weight != nullptr) store(weight + step.at, updated);
}

template <class T, class State, int N>
__global__ void muon_direction(Descent descent, State* gradient, State* momentum, T* direction,
                               int64_t count) {
  begin_kernel();
  const Stepper<State, N> step(descent);
  if (step.at >= count) return;

  const Floats<N> fresh = step.clipped(gradient) * (1 - step.beta1);
  const Floats<N> average = load<N>(momentum + step.at) * step.beta1 + fresh;
  store(gradient + step.at, Floats<N>{});
  store(direction + step.at, step.is_skipped() ? Floats<N>{} : average * step.beta1 + fresh);
  if (!step.is_skipped()) step.keep(momentum, average, StochasticRounding::first);
}

}  // namespace

Kernel prepare(const Device& device, const Convert& op) {
  return for_flat({op.x, op.out}, [&]<class From, int N>(Packing<From, N>) {
    return for_dtype(op.out.dtype, [&]<class To>(To) {
      return bind_kernel("convert", device, convert_state<From, To, N>, flat_grid<N>(op.x), op.x, op.out,
                         op.x.count());
    });
  });
}

Kernel prepare(const Device& device, const GradientNorm& op) {
  const int count = 8 * device.multiprocessors;
  return for_flat({op.x}, [&]<class T, int N>(Packing<T, N>) {
    return in_turn(
        count * size_of(DType::f32),
        {bind_kernel("gradient_norm", device, sum_squares<T, N>, {blocks(count), kThreads}, op.x,
                     op.x.count(), Workspace{}),
         bind_kernel("root_of_sum", device, root_of_sum, {blocks(1), kThreads}, Workspace{}, count, op.out)});
  });
}

Kernel prepare(const Device& device, const AdamW& op) {
  return for_flat(
      {op.master, op.gradient, op.first, op.second, op.weight}, [&]<class State, int N>(Packing<State, N>) {
        return bind_kernel("adamw", device, adamw<State, N>, flat_grid<N>(op.master), op, op.gradient,
                           op.first, op.second, op.master, op.weight, op.master.count(), op.decays);
      });
}

Kernel prepare(const Device& device, const MuonDirection& op) {
  return for_flat({op.gradient, op.momentum, op.direction}, [&]<class State, int N>(Packing<State, N>) {
    return for_direction<State>(op.direction, [&]<class T>(T) {
      return bind_kernel("muon_direction", device, muon_direction<T, State, N>, flat_grid<N>(op.gradient), op,
                         op.gradient, op.momentum, op.direction, op.gradient.count());
    });
  });
}

Kernel prepare(const Device& device, const MuonUpdate& op) {
  return for_flat({op.master, op.direction, op.weight}, [&]<class State, int N>(Packing<State, N>) {
    return for_direction<State>(op.direction, [&]<class T>(T) {
      return bind_kernel("muon_update", device, muon_update<T, State, N>, flat_grid<N>(op.master), op,
                         op.direction, op.master, op.weight, op.master.count(), op.scale, op.decays);
    });
  });
}

}  // namespace tonic::gpu
