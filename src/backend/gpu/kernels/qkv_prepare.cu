// The norm on queries and keys, the clip, the rotation and the write to the KV cache, in one pass. A block
// takes a token. A thread takes N elements from the low half of a head, with their partners in the high half.

#include "backend/gpu/kernels/column_sums.cuh"
#include "backend/gpu/kernels/held_row.cuh"
#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/pages.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

constexpr int kHeldRuns = 2;

// A thread's place in a row of q, k and v. Its run is one of the row's low halves, laid end to end.
struct Place {
  Run run;
  int head;    // Counting through queries, keys and values.
  int within;  // The low half's offset in the head.
  int column;  // Its offset in the row.
  bool is_query;
  bool is_value;

  __device__ Place(const Heads& heads, Run run)
      : run(run),
        head(static_cast<unsigned>(run.column) / (heads.dim / 2)),
        within(run.column - head * (heads.dim / 2)),
        column(head * heads.dim + within),
        is_query(head < heads.query),
        is_value(head >= heads.query + heads.kv) {}
};

// This thread's places among some of the heads.
template <int N, int kRuns>
struct Places {
  Heads heads;
  int count;

  template <class Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
    for_my_runs<N, kRuns>(count * heads.dim / 2, [&](Run run) { visit(Place(heads, run)); });
  }

  template <class Produce>
  __device__ __forceinline__ auto held(Produce produce) const {
    const auto values = hold<N, kRuns>(count * heads.dim / 2,
                                       [=, heads = heads](Run run) { return produce(Place(heads, run)); });
    return [values](const Place& place) { return values(place.run); };
  }
};

template <int N>
struct Halves {
  Floats<N> low;
  Floats<N> high;

  template <class T>
  __device__ static Halves at(const T* low, const Heads& heads) {
    return {load<N>(low), load<N>(low + heads.dim / 2)};
  }

  template <class T>
  __device__ void put(T* target, const Heads& heads) const {
    store(target, low);
    store(target + heads.dim / 2, high);
  }

  __device__ Halves operator*(const Halves& other) const { return {low * other.low, high * other.high}; }
  __device__ Halves operator*(float factor) const { return {low * factor, high * factor}; }
  __device__ Halves operator-(const Halves& other) const { return {low - other.low, high - other.high}; }
  __device__ float dot(const Halves& other) const {
    return add_dot(add_dot(0, low, other.low), high, other.high);
  }

  // `angles` holds cosines in its low half and sines in its high half. A direction of -1 turns back.
  __device__ Halves rotated(const Halves& angles, float direction) const {
    const Floats<N> sin = angles.high * direction;
    return {low * angles.low - high * sin, high * angles.low + low * sin};
  }
};

template <class T, int N>
struct Gains {
  const T* queries;
  const T* keys;
  bool per_head;

  explicit Gains(const auto& op)
      : queries(op.q_gain.template data<T>()),
        keys(op.k_gain.template data<T>()),
        per_head(op.q_gain.cols == op.heads.dim) {}

  __device__ Halves<N> at(const Heads& heads, const Place& place) const {
    const int offset = per_head ? place.within : place.column - (place.is_query ? 0 : heads.q_width());
    return Halves<N>::at((place.is_query ? queries : keys) + offset, heads);
  }
};

template <int N, int kRuns, class T>
__device__ __forceinline__ auto hold_halves(const Places<N, kRuns>& places, const T* row) {
  struct Pair {
    Stored<T, N> low;
    Stored<T, N> high;
  };
  const auto stored = places.held([=, half = places.heads.dim / 2](const Place& place) {
    return Pair{*reinterpret_cast<const Stored<T, N>*>(row + place.column),
                *reinterpret_cast<const Stored<T, N>*>(row + place.column + half)};
  });
  return [stored](const Place& place) {
    return Halves<N>{stored(place).low.widened(), stored(place).high.widened()};
  };
}

// Gives the mean of term(place) over a place's span: all queries, all keys, or its own head. A head's terms
// meet in shared memory, which has one `region` for each of these that is in use at once.
template <int N, int kRuns, class Term>
__device__ __forceinline__ auto span_means(const Places<N, kRuns>& places, bool per_head, int region,
                                           Term term) {
  const Heads& heads = places.heads;
  const int in_head = heads.dim / 2 / N;
  float* terms = &shared_memory<float>() + region * (heads.query + heads.kv) * in_head;
  Floats<2> totals{};
  if (per_head) __syncthreads();
  places.for_each([&](const Place& place) {
    if (place.is_value) return;
    const float value = term(place);
    if (per_head) terms[place.run.column / N] = value;
    totals = totals + (place.is_query ? Floats<2>{value, 0} : Floats<2>{0, value});
  });
  if (per_head) {
    __syncthreads();
  } else {
    totals = block_reduce(totals, Sum{}) * Floats<2>{1.0F / heads.q_width(), 1.0F / heads.kv_width()};
  }
  return [=, dim = heads.dim](const Place& place) {
    if (!per_head || place.is_value) return place.is_query ? totals[0] : totals[1];
    float sum = 0;
    for (int i = 0; i < in_head; ++i) sum += terms[place.head * in_head + i];
    return sum / dim;
  };
}

int span_bytes(const auto& op, int run_length, int regions) {
  const bool per_head = op.q_gain.cols == op.heads.dim;
  return per_head ? regions * (op.heads.q_width() + op.heads.kv_width()) / 2 / run_length * sizeof(float) : 0;
}

template <class T, int N, int kRuns, bool kNorm>
__global__ void __launch_bounds__(kSummingThreads)
    qkv_prepare(Matrix<T> qkv, Gains<T, N> gains, const int32_t* positions, Matrix<float> rotary,
                const int32_t* slots, Matrix<T> cache, Matrix<Fp8> fp8_cache, Matrix<T> out, Heads heads,
                float eps, float clip) {
  begin_kernel();
  const int row = blockIdx.x;
  const Places<N, kRuns> places{heads, heads.query + 2 * heads.kv};
  const float* angles = rotary[positions[row]];
  const int slot = slots != nullptr ? slots[row] : -1;
  const auto input = hold_halves(places, qkv[row]);

  const auto finish = [&](const Place& place, Halves<N> x) {
    if (clip != kNoLimit) x = {clamped(x.low, clip), clamped(x.high, clip)};
    if (!place.is_value) x = x.rotated(Halves<N>::at(angles + place.within, heads), 1);
    const auto put_in = [&](auto pages) {
      const int head = place.head - heads.query;
      x.put(cached_head(pages, heads.dim, slot / kPageTokens, head, slot % kPageTokens) + place.within,
            heads);
    };
    if (place.is_query || slots == nullptr) {
      x.put(out[row] + place.column, heads);
    } else if (slot >= 0) {
      fp8_cache ? put_in(fp8_cache) : put_in(cache);
    }
  };

  if constexpr (kNorm) {
    const auto squares = span_means(places, gains.per_head, 0,
                                    [&](const Place& place) { return input(place).dot(input(place)); });
    places.for_each([&](const Place& place) {
      const Halves<N> x = input(place);
      finish(place, place.is_value ? x : x * rsqrtf(squares(place) + eps) * gains.at(heads, place));
    });
  } else {
    places.for_each([&](const Place& place) { finish(place, input(place)); });
  }
}

// A gradient on its way back through the rotation and the clip, whose input is unclipped().
template <int N, class Unclipped>
__device__ __forceinline__ Halves<N> before_clip(Halves<N> gradient, const float* angles, const Heads& heads,
                                                 const Place& place, float clip, Unclipped unclipped) {
  if (!place.is_value) gradient = gradient.rotated(Halves<N>::at(angles + place.within, heads), -1);
  if (clip == kNoLimit) return gradient;
  const Halves<N> x = unclipped();
  return {through_clamp(gradient.low, x.low, clip), through_clamp(gradient.high, x.high, clip)};
}

// For the heads from `first_head` on, which have no norm.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    rotation_grad(Matrix<T> d_out, Matrix<T> qkv, const int32_t* positions, Matrix<float> rotary,
                  Matrix<T> d_qkv, Heads heads, int first_head, float clip) {
  begin_kernel();
  const int row = blockIdx.x;
  const int skipped = first_head * heads.dim / 2;
  for_my_columns<N>(heads.qkv_width() / 2 - skipped, [&](int column) {
    const Place place(heads, {0, skipped + column});
    const auto at = [&](Matrix<T> matrix) { return Halves<N>::at(matrix[row] + place.column, heads); };
    before_clip(at(d_out), rotary[positions[row]], heads, place, clip, [&] {
      return at(qkv);
    }).put(d_qkv[row] + place.column, heads);
  });
}

// For the queries and keys. The norm's rule is the one in norm_grad.cu.
template <class T, int N, int kRuns>
__global__ void __launch_bounds__(kSummingThreads)
    norm_rotation_grad(Matrix<T> d_out, Matrix<T> qkv, Gains<T, N> gains, const int32_t* positions,
                       Matrix<float> rotary, Matrix<T> d_qkv, float* partials, Heads heads, float eps,
                       float clip) {
  begin_kernel();
  const int half = heads.dim / 2;
  const Places<N, kRuns> places{heads, heads.query + heads.kv};
  ColumnSums<N, kRuns> d_low_gain(partials, places.count * heads.dim);
  ColumnSums<N, kRuns> d_high_gain(partials, places.count * heads.dim);

  for (int64_t row = blockIdx.x; row < qkv.rows; row += gridDim.x) {
    const float* angles = rotary[positions[row]];
    const auto input = hold_halves(places, qkv[row]);
    const auto d_rotated = hold_halves(places, d_out[row]);
    const auto squares = span_means(places, gains.per_head, 0,
                                    [&](const Place& place) { return input(place).dot(input(place)); });
    const auto r = places.held([&](const Place& place) { return rsqrtf(squares(place) + eps); });
    const auto d_y = places.held([&](const Place& place) {
      return before_clip(d_rotated(place), angles, heads, place, clip,
                         [&] { return input(place) * r(place) * gains.at(heads, place); });
    });
    const auto pulls = span_means(places, gains.per_head, 1, [&](const Place& place) {
      return (d_y(place) * gains.at(heads, place)).dot(input(place));
    });

    places.for_each([&](const Place& place) {
      const Halves<N> scaled = d_y(place) * r(place);
      const Halves<N> d_gain = scaled * input(place);
      d_low_gain.add(row, place.run.index, place.column, d_gain.low);
      d_high_gain.add(row, place.run.index, place.column + half, d_gain.high);
      (scaled * gains.at(heads, place) - input(place) * (r(place) * r(place) * r(place) * pulls(place)))
          .put(d_qkv[row] + place.column, heads);
    });
  }
  places.for_each([&](const Place& place) {
    d_low_gain.flush(place.run.index, place.column);
    d_high_gain.flush(place.run.index, place.column + half);
  });
}

}  // namespace

Kernel prepare(const Device& device, const QkvPrepare& op) {
  return for_holding<kHeldRuns, kSummingThreads>(
      op.qkv.dtype, op.qkv.cols / 2, op.heads.dim / 2,
      [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
        return bind_kernel("qkv_prepare", device,
                           op.q_gain ? qkv_prepare<T, N, kRuns, true> : qkv_prepare<T, N, kRuns, false>,
                           {blocks(op.qkv.rows), threads, span_bytes(op, N, 1)}, op.qkv, op, op.positions,
                           op.rotary, op.cache ? op.slots : Tensor{}, op.cache, if_fp8(op.cache), op.out,
                           op.heads, op.eps, op.clip);
      });
}

Kernel prepare(const Device& device, const QkvPrepareGrad& op) {
  const Heads& heads = op.heads;
  const int normalised_heads = op.q_gain ? heads.query + heads.kv : 0;
  const int64_t width = normalised_heads * heads.dim;
  const Kernel others = for_packing(op.d_out.dtype, heads.dim / 2, [&]<class T, int N>(Packing<T, N>) {
    return bind_kernel("rotation_grad", device, rotation_grad<T, N>,
                       {blocks(op.d_out.rows), threads_for((op.d_out.cols - width) / 2 / N)}, op.d_out,
                       op.qkv, op.positions, op.rotary, op.d_qkv, heads, normalised_heads, op.clip);
  });
  if (!op.q_gain) return others;

  return for_holding<kHeldRuns, kSummingThreads>(
      op.d_out.dtype, width / 2, heads.dim / 2,
      [&]<class T, int N, int kRuns>(Holding<T, N, kRuns>, int threads) {
        const int count = persistent_blocks(device, op.d_out.rows, threads);
        const Partials queries{count, width, 0, heads.q_width()};
        const Partials keys{count, width, heads.q_width(), heads.kv_width()};
        return in_turn(
            queries.bytes(),
            {bind_kernel("norm_rotation_grad", device, norm_rotation_grad<T, N, kRuns>,
                         {blocks(count), threads, span_bytes(op, N, 2)}, op.d_out, op.qkv, op, op.positions,
                         op.rotary, op.d_qkv, Workspace{}, heads, op.eps, op.clip),
             others, add_partials(device, queries, op.d_q_gain), add_partials(device, keys, op.d_k_gain)});
      });
}

}  // namespace tonic::gpu
