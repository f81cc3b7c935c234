// The norms on queries, keys and values, the clip, the rotation and the write to the KV cache, in one pass. A
// block takes a token, or some of its heads if each has its own norm. A thread takes N elements of a head and
// their partners in the rotation. Elements that do not turn are paired likewise, among themselves.

#include <numeric>

#include "backend/gpu/kernels/column_sums.cuh"
#include "backend/gpu/kernels/held_row.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/pages.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kHeldRuns = 2;

// What QkvPrepare shares with its gradient.
template <class T>
struct Preparation {
  Heads heads;
  const T* q_gain;
  const T* k_gain;
  const int32_t* positions;
  Matrix<float> rotary;
  const float* query_scales;
  float gain_offset;
  float eps;
  float clip;
  bool per_head;
  int normalised_heads;  // From the first on.

  explicit Preparation(const auto& op)
      : heads(op.heads),
        q_gain(op.q_gain.template data<T>()),
        k_gain(op.k_gain.template data<T>()),
        positions(op.positions.template data<int32_t>()),
        rotary(op.rotary),
        query_scales(op.query_scales.template data<float>()),
        gain_offset(op.gain_offset),
        eps(op.eps),
        clip(op.clip),
        per_head(has_norm_per_head(op)),
        normalised_heads(heads_with_norms(op)) {}

  static bool has_norm_per_head(const auto& op) { return op.q_gain.cols == op.heads.dim; }
  static int heads_with_norms(const auto& op) {
    return op.q_gain ? op.heads.query + (op.normalises_values ? 2 : 1) * op.heads.kv : 0;
  }
};

// A thread's place in a row of q, k and v. Its run is among the first elements of the block's pairs.
struct Place {
  Run run;
  int head;  // Counting through queries, keys and values.
  int pair;  // In the head.
  bool turns;
  int within;    // The offset of the pair's first element in the head.
  int distance;  // From there to its second.
  int column;    // Its offset in the row.
  bool is_query;
  bool is_value;

  template <class T>
  __device__ Place(const Preparation<T>& op, int first_head, Run run)
      : run(run),
        head(first_head + static_cast<unsigned>(run.column) / (op.heads.dim / 2)),
        pair(run.column - (head - first_head) * (op.heads.dim / 2)),
        turns(2 * pair < static_cast<int>(op.rotary.cols)),
        within(turns ? pair : pair + static_cast<int>(op.rotary.cols) / 2),
        distance(
            (turns ? static_cast<int>(op.rotary.cols) : op.heads.dim - static_cast<int>(op.rotary.cols)) / 2),
        column(head * op.heads.dim + within),
        is_query(head < op.heads.query),
        is_value(head >= op.heads.query + op.heads.kv) {}
};

// This thread's places, where the blocks of a row divide the first `total` heads between them.
template <class T, int N, int kRuns>
struct Places {
  const Preparation<T>& op;
  int first_head;
  int count;

  __device__ Places(const Preparation<T>& op, int total, int in_block)
      : op(op), first_head(blockIdx.y * in_block), count(min(in_block, total - first_head)) {}

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_my_runs<N, kRuns>(count * op.heads.dim / 2, [&](Run run) { visit(Place(op, first_head, run)); });
  }

  template <class Produce>
  __device__ __forceinline__ auto held(Produce produce) const {
    const auto values = hold<N, kRuns>(
        count * op.heads.dim / 2, [this, produce](Run run) { return produce(Place(op, first_head, run)); });
    return [values](const Place& place) { return values(place.run); };
  }
};

template <int N>
struct Halves {
  Floats<N> low;
  Floats<N> high;

  template <class T>
  __device__ static Halves at(const T* low, const Place& place) {
    return {load<N>(low), load<N>(low + place.distance)};
  }

  template <class T>
  __device__ void put(T* target, const Place& place) const {
    store(target, low);
    store(target + place.distance, high);
  }

  __device__ Halves operator*(const Halves& other) const { return {low * other.low, high * other.high}; }
  __device__ Halves operator*(float factor) const { return {low * factor, high * factor}; }
  __device__ Halves operator-(const Halves& other) const { return {low - other.low, high - other.high}; }
  __device__ float dot(const Halves& other) const {
    return add_dot(add_dot(0, low, other.low), high, other.high);
  }

  // Rotated and scaled for a position. A direction of -1 gives the gradient.
  template <class T>
  __device__ Halves positioned(const Preparation<T>& op, const Place& place, int position,
                               float direction) const {
    Halves x = *this;
    if (place.turns && !place.is_value) {
      const Halves angles = at(op.rotary[position] + place.pair, place);  // Cosines and sines.
      const Floats<N> sin = angles.high * direction;
      x = {low * angles.low - high * sin, high * angles.low + low * sin};
    }
    return place.is_query && op.query_scales != nullptr ? x * op.query_scales[position] : x;
  }
};

template <int N, class T>
__device__ __forceinline__ Halves<N> gains_at(const Preparation<T>& op, const Place& place) {
  if (place.is_value) return {Floats<N>{} + 1, Floats<N>{} + 1};
  const int offset = op.per_head ? place.within : place.column - (place.is_query ? 0 : op.heads.q_width());
  const Halves<N> gains = Halves<N>::at((place.is_query ? op.q_gain : op.k_gain) + offset, place);
  return {gains.low + op.gain_offset, gains.high + op.gain_offset};
}

template <class T, int N, int kRuns>
__device__ __forceinline__ auto hold_halves(const Places<T, N, kRuns>& places, const T* row) {
  struct Pair {
    Stored<T, N> low;
    Stored<T, N> high;
  };
  const auto stored = places.held([=](const Place& place) {
    return Pair{*reinterpret_cast<const Stored<T, N>*>(row + place.column),
                *reinterpret_cast<const Stored<T, N>*>(row + place.column + place.distance)};
  });
  return [stored](const Place& place) {
    return Halves<N>{stored(place).low.widened(), stored(place).high.widened()};
  };
}

// Gives the mean of term(place) over a place's span: all queries, all keys, or its own head. A head's terms
// meet in shared memory, which has one `region` for each of these that is in use at once.
template <class T, int N, int kRuns, class Term>
__device__ __forceinline__ auto span_means(const Places<T, N, kRuns>& places, int region, Term term) {
  const Heads& heads = places.op.heads;
  const bool per_head = places.op.per_head;
  const int in_head = heads.dim / 2 / N;
  float* terms = &shared_memory<float>() + region * places.count * in_head;
  Floats<2> totals{};
  if (per_head) __syncthreads();
  places.for_each([&](const Place& place) {
    if (place.head >= places.op.normalised_heads) return;
    const float value = term(place);
    if (per_head) terms[place.run.column / N] = value;
    totals = totals + (place.is_query ? Floats<2>{value, 0} : Floats<2>{0, value});
  });
  if (per_head) {
    __syncthreads();
  } else {
    totals = block_reduce(totals, Sum{}) * Floats<2>{1.0F / heads.q_width(), 1.0F / heads.kv_width()};
  }
  return [=, dim = heads.dim, first_head = places.first_head](const Place& place) {
    if (!per_head) return place.is_query ? totals[0] : totals[1];
    float sum = 0;
    for (int i = 0; i < in_head; ++i) sum += terms[(place.head - first_head) * in_head + i];
    return sum / dim;
  };
}

template <class T, int N, int kRuns, bool kNorm>
__global__ void __launch_bounds__(kSummingThreads)
    qkv_prepare(Matrix<T> qkv, const Preparation<T> op, const int32_t* slots, Matrix<T> cache,
                Matrix<Fp8> fp8_cache, Matrix<T> out, int heads_in_block) {
  begin_kernel();
  const Heads& heads = op.heads;
  const int row = blockIdx.x;
  const Places<T, N, kRuns> places(op, heads.query + 2 * heads.kv, heads_in_block);
  const int position = op.positions[row];
  const int slot = slots != nullptr ? slots[row] : -1;
  const auto input = hold_halves(places, qkv[row]);

  const auto finish = [&](const Place& place, Halves<N> x) {
    if (op.clip != kNoLimit) x = {clamped(x.low, op.clip), clamped(x.high, op.clip)};
    x = x.positioned(op, place, position, 1);
    const auto put_in = [&](auto pages) {
      const int head = place.head - heads.query;
      x.put(cached_head(pages, heads.dim, slot / kPageTokens, head, slot % kPageTokens) + place.within,
            place);
    };
    if (place.is_query || slots == nullptr) {
      x.put(out[row] + place.column, place);
    } else if (slot >= 0) {
      fp8_cache ? put_in(fp8_cache) : put_in(cache);
    }
  };

  if constexpr (kNorm) {
    const auto squares =
        span_means(places, 0, [&](const Place& place) { return input(place).dot(input(place)); });
    places.for_each([&](const Place& place) {
      const Halves<N> x = input(place);
      finish(place, place.head >= op.normalised_heads
                        ? x
                        : x * rsqrtf(squares(place) + op.eps) * gains_at<N>(op, place));
    });
  } else {
    places.for_each([&](const Place& place) { finish(place, input(place)); });
  }
}

// A gradient on its way back through the rotation and the clip, whose input is unclipped().
template <int N, class T, class Unclipped>
__device__ __forceinline__ Halves<N> before_clip(Halves<N> gradient, const Preparation<T>& op,
                                                 const Place& place, int position, Unclipped unclipped) {
  gradient = gradient.positioned(op, place, position, -1);
  if (op.clip == kNoLimit) return gradient;
  const Halves<N> x = unclipped();
  return {through_clamp(gradient.low, x.low, op.clip), through_clamp(gradient.high, x.high, op.clip)};
}

// For the heads that have no norm.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    rotation_grad(Matrix<T> d_out, Matrix<T> qkv, const Preparation<T> op, Matrix<T> d_qkv) {
  begin_kernel();
  const int row = blockIdx.x;
  for_my_columns<N>((op.heads.qkv_width() - op.normalised_heads * op.heads.dim) / 2, [&](int column) {
    const Place place(op, op.normalised_heads, {0, column});
    const auto at = [&](Matrix<T> matrix) { return Halves<N>::at(matrix[row] + place.column, place); };
    before_clip(at(d_out), op, place, op.positions[row], [&] {
      return at(qkv);
    }).put(d_qkv[row] + place.column, place);
  });
}

// For the others. The norm's rule is the one in norm_grad.cu.
template <class T, int N, int kRuns>
__global__ void __launch_bounds__(kSummingThreads)
    norm_rotation_grad(Matrix<T> d_out, Matrix<T> qkv, const Preparation<T> op, Matrix<T> d_qkv,
                       float* partials, int heads_in_block) {
  begin_kernel();
  const Places<T, N, kRuns> places(op, op.normalised_heads, heads_in_block);
  ColumnSums<N, kRuns> d_low_gain(partials, op.normalised_heads * op.heads.dim);
  ColumnSums<N, kRuns> d_high_gain(partials, op.normalised_heads * op.heads.dim);

  for (int64_t row = blockIdx.x; row < qkv.rows; row += gridDim.x) {
    const int position = op.positions[row];
    const auto input = hold_halves(places, qkv[row]);
    const auto d_rotated = hold_halves(places, d_out[row]);
    const auto squares =
        span_means(places, 0, [&](const Place& place) { return input(place).dot(input(place)); });
    const auto r = places.held([&](const Place& place) { return rsqrtf(squares(place) + op.eps); });
    const auto d_y = places.held([&](const Place& place) {
      return before_clip(d_rotated(place), op, place, position,
                         [&] { return input(place) * r(place) * gains_at<N>(op, place); });
    });
    const auto pulls = span_means(places, 1, [&](const Place& place) {
      return (d_y(place) * gains_at<N>(op, place)).dot(input(place));
    });

    places.for_each([&](const Place& place) {
      const Halves<N> scaled = d_y(place) * r(place);
      const Halves<N> d_gain = scaled * input(place);
      d_low_gain.add(row, place.run.index, place.column, d_gain.low);
      d_high_gain.add(row, place.run.index, place.column + place.distance, d_gain.high);
      (scaled * gains_at<N>(op, place) - input(place) * (r(place) * r(place) * r(place) * pulls(place)))
          .put(d_qkv[row] + place.column, place);
    });
  }
  places.for_each([&](const Place& place) {
    d_low_gain.flush(place.run.index, place.column);
    d_high_gain.flush(place.run.index, place.column + place.distance);
  });
}

// No run may straddle a multiple of this.
int64_t run_unit(const auto& op) { return std::gcd<int64_t>(op.heads.dim, op.rotary.cols) / 2; }

// Calls build(Holding, grid, heads in a block) for a kernel over the first `total` heads of a row. The grid
// lacks its width, and has shared memory for one region of span_means().
Kernel for_heads(const auto& op, DType dtype, int total, const auto& build) {
  constexpr int kMostElements = 8192;  // That a block holds in any dtype.
  const bool per_head = Preparation<float>::has_norm_per_head(op);
  const int parts = per_head ? ceil_div(total, std::max(kMostElements / op.heads.dim, 1)) : 1;
  const int in_block = ceil_div(total, parts);
  const int pairs = in_block * op.heads.dim / 2;
  return for_holding<kHeldRuns, kSummingThreads>(
      dtype, pairs, run_unit(op), [&]<class T, int N, int kRuns>(Holding<T, N, kRuns> holding, int threads) {
        const int shared_bytes = per_head ? pairs / N * sizeof(float) : 0;
        return build(holding, Grid{blocks(1, ceil_div(total, in_block)), threads, shared_bytes}, in_block);
      });
}

}  // namespace

Kernel prepare(const Device& device, const QkvPrepare& op) {
  return for_heads(op, op.qkv.dtype, op.heads.query + 2 * op.heads.kv,
                   [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, Grid grid, int in_block) {
                     grid.blocks.x = op.qkv.rows;
                     return bind_kernel(
                         "qkv_prepare", device,
                         op.q_gain ? qkv_prepare<T, N, kRuns, true> : qkv_prepare<T, N, kRuns, false>, grid,
                         op.qkv, op, op.cache ? op.slots : Tensor{}, op.cache, if_fp8(op.cache), op.out,
                         in_block);
                   });
}

Kernel prepare(const Device& device, const QkvPrepareGrad& op) {
  const Heads& heads = op.heads;
  const int normalised_heads = Preparation<float>::heads_with_norms(op);
  const int64_t width = normalised_heads * heads.dim;
  const Kernel others = for_packing(op.d_out.dtype, run_unit(op), [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("rotation_grad", device, rotation_grad<T, N>,
                       {blocks(op.d_out.rows), threads_for((op.d_out.cols - width) / 2 / N)}, op.d_out,
                       op.qkv, op, op.d_qkv);
  });
  if (!op.q_gain) return others;

  return for_heads(
      op, op.d_out.dtype, normalised_heads,
      [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, Grid grid, int in_block) {
        grid.blocks.x = ceil_div(persistent_blocks(device, op.d_out.rows, grid.threads), grid.blocks.y);
        grid.shared_bytes *= 2;
        const Partials queries{grid.blocks.x, width, 0, heads.q_width()};
        const Partials keys{grid.blocks.x, width, heads.q_width(), heads.kv_width()};
        std::vector kernels = {bind_kernel("norm_rotation_grad", device, norm_rotation_grad<T, N, kRuns>,
                                           grid, op.d_out, op.qkv, op, op.d_qkv, Workspace{}, in_block)};
        if (width < op.d_out.cols) kernels.push_back(others);
        kernels.push_back(add_partials(device, queries, op.d_q_gain));
        if (op.k_gain) kernels.push_back(add_partials(device, keys, op.d_k_gain));
        return in_turn(queries.bytes(), kernels);
      });
}

}  // namespace tonic::gpu
