// The norm on queries and keys, the rotation and the write to the KV cache, in one pass. A block takes a
// token. A thread takes N elements from the low half of a head, with their partners in the high half.

#include "backend/gpu/kernels.h"
#include "backend/gpu/pages.cuh"
#include "backend/gpu/reduce.cuh"
#include "backend/gpu/rms.cuh"

namespace tonic::gpu {
namespace {

// A thread's place in a row of q, k and v.
struct Place {
  int head;    // Counting through queries, keys and values.
  int within;  // The low half's offset in the head.
  int column;  // Its offset in the row.
  bool is_query;
  bool is_value;

  __device__ Place(const Heads& heads, int index)
      : head(index / (heads.dim / 2)),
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

  // `angles` holds cosines in its low half and sines in its high half. A direction of -1 turns back.
  __device__ Halves rotated(const Halves& angles, float direction) const {
    const Floats<N> sin = angles.high * direction;
    return {low * angles.low - high * sin, high * angles.low + low * sin};
  }
};

template <int N, class T>
__device__ Halves<N> gain_at(const T* q_gain, const T* k_gain, const Heads& heads, const Place& place) {
  return Halves<N>::at(place.is_query ? q_gain + place.column : k_gain + place.column - heads.q_width(),
                       heads);
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    qkv_prepare(Matrix<T> qkv, const T* q_gain, const T* k_gain, const int32_t* positions,
                Matrix<float> rotary, const int32_t* slots, Matrix<T> cache, Matrix<T> out, Heads heads,
                float eps) {
  begin_kernel();
  const int row = blockIdx.x;
  const float* angles = rotary[positions[row]];
  const int slot = cache ? slots[row] : -1;

  Floats<2> squares{};  // Of the queries, and of the keys.
  if (q_gain != nullptr) {
    for_my_places<N>(heads, [&](const Place& place) {
      if (place.is_value) return;
      const auto x = Halves<N>::at(qkv[row] + place.column, heads);
      const float sum = add_dot(add_dot(0, x.low, x.low), x.high, x.high);
      squares = squares + (place.is_query ? Floats<2>{sum, 0} : Floats<2>{0, sum});
    });
    squares = block_reduce(squares, Sum{});
  }

  for_my_places<N>(heads, [&](const Place& place) {
    auto x = Halves<N>::at(qkv[row] + place.column, heads);
    if (!place.is_value) {
      if (q_gain != nullptr) {
        const float factor = place.is_query ? inverse_rms(squares[0], heads.q_width(), eps)
                                            : inverse_rms(squares[1], heads.kv_width(), eps);
        const auto gain = gain_at<N>(q_gain, k_gain, heads, place);
        x = {x.low * factor * gain.low, x.high * factor * gain.high};
      }
      x = x.rotated(Halves<N>::at(angles + place.within, heads), 1);
    }
    if (place.is_query || !cache) {
      x.put(out[row] + place.column, heads);
    } else if (slot >= 0) {
      T* head =
          cached_head(cache, heads.dim, slot / kPageTokens, place.head - heads.query, slot % kPageTokens);
      x.put(head + place.within, heads);
    }
  });
}

template <class T, int N>
__device__ Halves<N> unrotated(const T* d_out, const float* angles, const Heads& heads, const Place& place) {
  const auto gradient = Halves<N>::at(d_out + place.column, heads);
  return place.is_value ? gradient : gradient.rotated(Halves<N>::at(angles + place.within, heads), -1);
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    rotation_grad(Matrix<T> d_out, const int32_t* positions, Matrix<float> rotary, Matrix<T> d_qkv,
                  Heads heads) {
  begin_kernel();
  const int row = blockIdx.x;
  for_my_places<N>(heads, [&](const Place& place) {
    unrotated<T, N>(d_out[row], rotary[positions[row]], heads, place).put(d_qkv[row] + place.column, heads);
  });
}

constexpr int kNormGradThreads = 512;  // Leaves each the registers for two ColumnSums.

template <class T, int N>
__global__ void __launch_bounds__(kNormGradThreads)
    norm_rotation_grad(Matrix<T> d_out, Matrix<T> qkv, const T* q_gain, const T* k_gain,
                       const int32_t* positions, Matrix<float> rotary, Matrix<T> d_qkv, float* partials,
                       Heads heads, float eps) {
  begin_kernel();
  const int half = heads.dim / 2;
  const int normalised_width = heads.q_width() + heads.kv_width();
  const int first_column = Place(heads, threadIdx.x * N).column;
  ColumnSums<N> d_low_gain(partials, normalised_width, first_column);
  ColumnSums<N> d_high_gain(partials, normalised_width, first_column + half);

  for (int64_t row = blockIdx.x; row < qkv.rows; row += gridDim.x) {
    const float* angles = rotary[positions[row]];
    Floats<4> totals{};  // The queries' two, then the keys'.
    for_my_places<N>(heads, [&](const Place& place) {
      if (place.is_value) return;
      const auto d_y = unrotated<T, N>(d_out[row], angles, heads, place);
      const auto x = Halves<N>::at(qkv[row] + place.column, heads);
      const auto gain = gain_at<N>(q_gain, k_gain, heads, place);
      const auto sums =
          RmsGradient::add(RmsGradient::add({}, d_y.low, x.low, gain.low), d_y.high, x.high, gain.high);
      totals =
          totals + (place.is_query ? Floats<4>{sums[0], sums[1], 0, 0} : Floats<4>{0, 0, sums[0], sums[1]});
    });
    totals = block_reduce(totals, Sum{});

    for_my_places<N>(heads, [&](const Place& place) {
      auto gradient = unrotated<T, N>(d_out[row], angles, heads, place);
      if (!place.is_value) {
        const RmsGradient rule = place.is_query ? RmsGradient({totals[0], totals[1]}, heads.q_width(), eps)
                                                : RmsGradient({totals[2], totals[3]}, heads.kv_width(), eps);
        const auto x = Halves<N>::at(qkv[row] + place.column, heads);
        const auto gain = gain_at<N>(q_gain, k_gain, heads, place);
        d_low_gain.add(row, place.column, rule.d_gain(gradient.low, x.low));
        d_high_gain.add(row, place.column + half, rule.d_gain(gradient.high, x.high));
        gradient = {rule.d_x(gradient.low, x.low, gain.low), rule.d_x(gradient.high, x.high, gain.high)};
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
    return bind("qkv_prepare", device, qkv_prepare<T, N>,
                {blocks(op.qkv.rows), threads_for(op.qkv.cols / 2 / N)}, op.qkv, op.q_gain, op.k_gain,
                op.positions, op.rotary, op.slots, op.cache, op.out, op.heads, op.eps);
  });
}

Kernel prepare(const Device& device, const QkvPrepareGrad& op) {
  return for_packing(op.d_out.dtype, op.heads.dim / 2, [&]<class T, int N>(Packing<T, N>) {
    const int wanted_threads = threads_for(op.d_out.cols / 2 / N);
    if (!op.q_gain) {
      return bind("rotation_grad", device, rotation_grad<T, N>, {blocks(op.d_out.rows), wanted_threads},
                  op.d_out, op.positions, op.rotary, op.d_qkv, op.heads);
    }
    const int threads = std::min(wanted_threads, kNormGradThreads);
    const int count = persistent_blocks(device, op.d_out.rows, threads);
    const int width = op.heads.q_width() + op.heads.kv_width();
    return in_turn(
        count * (op.d_q_gain.bytes() + op.d_k_gain.bytes()),
        {bind("norm_rotation_grad", device, norm_rotation_grad<T, N>, {blocks(count), threads}, op.d_out,
              op.qkv, op.q_gain, op.k_gain, op.positions, op.rotary, op.d_qkv, Workspace{}, op.heads, op.eps),
         add_partials(device, count, width, 0, op.d_q_gain),
         add_partials(device, count, width, op.heads.q_width(), op.d_k_gain)});
  });
}

}  // namespace tonic::gpu
