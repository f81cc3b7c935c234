// The norm on queries and keys, the clip, the rotation and the write to the KV cache, in one pass. A block
// takes a token. A thread takes N elements from the low half of a head, with their partners in the high half.

#include "backend/gpu/column_sums.cuh"
#include "backend/gpu/kernels.h"
#include "backend/gpu/pages.cuh"
#include "backend/gpu/reduce.cuh"

namespace tonic::gpu {
namespace {

// A thread's place in a row of q, k and v.
struct Place {
  int index;   // In the row's low halves, laid end to end.
  int head;    // Counting through queries, keys and values.
  int within;  // The low half's offset in the head.
  int column;  // Its offset in the row.
  bool is_query;
  bool is_value;

  __device__ Place(const Heads& heads, int index)
      : index(index),
        head(index / (heads.dim / 2)),
        within(index % (heads.dim / 2)),
        column(head * heads.dim + within),
        is_query(head < heads.query),
        is_value(head >= heads.query + heads.kv) {}
};

template <int N, class Visit>
__device__ __forceinline__ void for_my_places(const Heads& heads, Visit visit) {
  for_my_columns<N>(heads.qkv_width() / 2, [&](int index) { visit(Place(heads, index)); });
}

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

// The mean of term(place) over each span that is normalised as one: all queries and all keys, or each head. A
// head's terms meet in shared memory, which has one `region` for each of these that is in use at once.
template <int N>
class SpanMeans {
 public:
  static int shared_bytes(const Heads& heads, int regions) {
    return regions * heads.qkv_width() / 2 / N * sizeof(float);
  }

  template <class Term>
  __device__ SpanMeans(const Heads& heads, bool per_head, int region, Term term)
      : terms_(per_head ? &shared_memory<float>() + region * (heads.qkv_width() / 2 / N) : nullptr) {
    if (per_head) __syncthreads();
    for_my_places<N>(heads, [&](const Place& place) {
      if (place.is_value) return;
      const float value = term(place);
      if (per_head) terms_[place.index / N] = value;
      totals_ = totals_ + (place.is_query ? Floats<2>{value, 0} : Floats<2>{0, value});
    });
    if (per_head) {
      __syncthreads();
    } else {
      totals_ = block_reduce(totals_, Sum{});
    }
  }

  __device__ float at(const Heads& heads, const Place& place) const {
    if (terms_ == nullptr)
      return place.is_query ? totals_[0] / heads.q_width() : totals_[1] / heads.kv_width();
    const int count = heads.dim / 2 / N;
    float sum = 0;
    for (int i = 0; i < count; ++i) sum += terms_[place.head * count + i];
    return sum / heads.dim;
  }

 private:
  float* terms_;
  Floats<2> totals_{};
};

template <class T, int N, bool kNorm>
__global__ void __launch_bounds__(kMaxThreads)
    qkv_prepare(Matrix<T> qkv, Gains<T, N> gains, const int32_t* positions, Matrix<float> rotary,
                const int32_t* slots, Matrix<T> cache, Matrix<T> out, Heads heads, float eps, float clip) {
  begin_kernel();
  const int row = blockIdx.x;
  const float* angles = rotary[positions[row]];
  const int slot = cache ? slots[row] : -1;
  const auto input = [&](const Place& place) { return Halves<N>::at(qkv[row] + place.column, heads); };

  const auto finish = [&](const Place& place, Halves<N> x) {
    if (clip != kNoLimit) x = {clamped(x.low, clip), clamped(x.high, clip)};
    if (!place.is_value) x = x.rotated(Halves<N>::at(angles + place.within, heads), 1);
    if (place.is_query || !cache) {
      x.put(out[row] + place.column, heads);
    } else if (slot >= 0) {
      T* head =
          cached_head(cache, heads.dim, slot / kPageTokens, place.head - heads.query, slot % kPageTokens);
      x.put(head + place.within, heads);
    }
  };

  if constexpr (kNorm) {
    const SpanMeans<N> squares(heads, gains.per_head, 0,
                               [&](const Place& place) { return input(place).dot(input(place)); });
    for_my_places<N>(heads, [&](const Place& place) {
      const Halves<N> x = input(place);
      finish(place, place.is_value ? x : x * rsqrtf(squares.at(heads, place) + eps) * gains.at(heads, place));
    });
  } else {
    for_my_places<N>(heads, [&](const Place& place) { finish(place, input(place)); });
  }
}

// The gradient on its way back through the rotation and the clip, whose input is unclipped().
template <int N, class T, class Unclipped>
__device__ Halves<N> before_clip(const T* d_out, const float* angles, const Heads& heads, const Place& place,
                                 float clip, Unclipped unclipped) {
  Halves<N> gradient = Halves<N>::at(d_out + place.column, heads);
  if (!place.is_value) gradient = gradient.rotated(Halves<N>::at(angles + place.within, heads), -1);
  if (clip == kNoLimit) return gradient;
  const Halves<N> x = unclipped();
  return {through_clamp(gradient.low, x.low, clip), through_clamp(gradient.high, x.high, clip)};
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    rotation_grad(Matrix<T> d_out, Matrix<T> qkv, const int32_t* positions, Matrix<float> rotary,
                  Matrix<T> d_qkv, Heads heads, float clip) {
  begin_kernel();
  const int row = blockIdx.x;
  for_my_places<N>(heads, [&](const Place& place) {
    const auto input = [&] { return Halves<N>::at(qkv[row] + place.column, heads); };
    before_clip<N>(d_out[row], rotary[positions[row]], heads, place, clip, input)
        .put(d_qkv[row] + place.column, heads);
  });
}

constexpr int kNormGradThreads = 512;  // Leaves each the registers for two ColumnSums.

// The norm's rule is the one in norm.cu.
template <class T, int N>
__global__ void __launch_bounds__(kNormGradThreads)
    norm_rotation_grad(Matrix<T> d_out, Matrix<T> qkv, Gains<T, N> gains, const int32_t* positions,
                       Matrix<float> rotary, Matrix<T> d_qkv, float* partials, Heads heads, float eps,
                       float clip) {
  begin_kernel();
  const int half = heads.dim / 2;
  const int normalised_width = heads.q_width() + heads.kv_width();
  const int first_column = Place(heads, threadIdx.x * N).column;
  ColumnSums<N> d_low_gain(partials, normalised_width, first_column);
  ColumnSums<N> d_high_gain(partials, normalised_width, first_column + half);

  for (int64_t row = blockIdx.x; row < qkv.rows; row += gridDim.x) {
    if (const int64_t next = row + gridDim.x; next < qkv.rows) {
      for_my_columns<N>(qkv.cols, [&](int column) {
        prefetch(d_out[next] + column);
        if (column < normalised_width) prefetch(qkv[next] + column);
      });
    }
    const float* angles = rotary[positions[row]];
    const auto input = [&](const Place& place) { return Halves<N>::at(qkv[row] + place.column, heads); };
    const SpanMeans<N> squares(heads, gains.per_head, 0,
                               [&](const Place& place) { return input(place).dot(input(place)); });
    const auto inverse_rms = [&](const Place& place) { return rsqrtf(squares.at(heads, place) + eps); };
    const auto d_normalised = [&](const Place& place) {
      return before_clip<N>(d_out[row], angles, heads, place, clip, [&] {
        return place.is_value ? input(place) : input(place) * inverse_rms(place) * gains.at(heads, place);
      });
    };
    const SpanMeans<N> pulls(heads, gains.per_head, 1, [&](const Place& place) {
      return (d_normalised(place) * gains.at(heads, place)).dot(input(place));
    });

    for_my_places<N>(heads, [&](const Place& place) {
      Halves<N> gradient = d_normalised(place);
      if (!place.is_value) {
        const float r = inverse_rms(place);
        const Halves<N> x = input(place);
        const Halves<N> d_gain = gradient * x * r;
        d_low_gain.add(row, place.column, d_gain.low);
        d_high_gain.add(row, place.column + half, d_gain.high);
        gradient = gradient * gains.at(heads, place) * r - x * (r * r * r * pulls.at(heads, place));
      }
      gradient.put(d_qkv[row] + place.column, heads);
    });
  }
  d_low_gain.flush();
  d_high_gain.flush();
}

}  // namespace

Kernel prepare(const Device& device, const QkvPrepare& op) {
  return for_packing(op.qkv.dtype, op.heads.dim / 2, [&]<class T, int N>(Packing<T, N>) {
    const Grid grid{blocks(op.qkv.rows), threads_for(op.qkv.cols / 2 / N),
                    SpanMeans<N>::shared_bytes(op.heads, op.q_gain.cols == op.heads.dim ? 1 : 0)};
    return bind_kernel("qkv_prepare", device, op.q_gain ? qkv_prepare<T, N, true> : qkv_prepare<T, N, false>,
                       grid, op.qkv, op, op.positions, op.rotary, op.slots, op.cache, op.out, op.heads,
                       op.eps, op.clip);
  });
}

Kernel prepare(const Device& device, const QkvPrepareGrad& op) {
  return for_packing(op.d_out.dtype, op.heads.dim / 2, [&]<class T, int N>(Packing<T, N>) {
    const int wanted_threads = threads_for(op.d_out.cols / 2 / N);
    if (!op.q_gain) {
      return bind_kernel("rotation_grad", device, rotation_grad<T, N>,
                         {blocks(op.d_out.rows), wanted_threads}, op.d_out, op.qkv, op.positions, op.rotary,
                         op.d_qkv, op.heads, op.clip);
    }
    const int threads = std::min(wanted_threads, kNormGradThreads);
    const int count = persistent_blocks(device, op.d_out.rows, 2 * threads);
    const int64_t width = op.heads.q_width() + op.heads.kv_width();
    const Partials queries{count, width, 0, op.heads.q_width()};
    const Partials keys{count, width, op.heads.q_width(), op.heads.kv_width()};
    const Grid grid{blocks(count), threads,
                    SpanMeans<N>::shared_bytes(op.heads, op.q_gain.cols == op.heads.dim ? 2 : 0)};
    return in_turn(
        queries.bytes(),
        {bind_kernel("norm_rotation_grad", device, norm_rotation_grad<T, N>, grid, op.d_out, op.qkv, op,
                     op.positions, op.rotary, op.d_qkv, Workspace{}, op.heads, op.eps, op.clip),
         add_partials(device, queries, op.d_q_gain), add_partials(device, keys, op.d_k_gain)});
  });
}

}  // namespace tonic::gpu
