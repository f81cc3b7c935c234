// Casts to FP8 under one scale, with the transpose, and with SwiGLU or its gradient computed on the way.
//
// The scale follows from the largest value, which is known only at the end. So a first launch casts with the
// last run's scale while each of its blocks notes its largest value. A second one finds the true scale from
// those, and leaves at once if the guess was right, or else casts again. The result is that of two passes,
// for little more than the cost of one.
//
// Blocks are persistent, and take tiles of 128 x 128. A thread takes four rows of eight columns at a time,
// which it stores along the rows directly, and along the columns by way of shared memory.

#include "backend/gpu/kernels/kernels.h"
#include "backend/gpu/launch.cuh"
#include "backend/gpu/reduce.cuh"
#include "backend/gpu/swiglu.cuh"
#include "ops/tensor_scale.h"

namespace tonic::gpu {
namespace {

constexpr int kSide = 128;
constexpr int kThreads = 256;
constexpr int kRun = 8;   // A thread's columns.
constexpr int kQuad = 4;  // Its rows, whose codes fill a word of the transpose.
constexpr int kRunsInRow = kSide / kRun;
constexpr int kQuads = kSide / kQuad;

using Run = Stored<Bf16, kRun>;

__device__ __forceinline__ Run run_at(const Bf16* address) { return *reinterpret_cast<const Run*>(address); }

// A source reads what one run of y is made from, and then gives that run of each of y's kParts column blocks.
struct Plain {
  static constexpr int kParts = 1;
  static constexpr int kResidentBlocks = 5;
  Matrix<Bf16> x;

  explicit Plain(const Cast& op) : x(op.x) {}

  __device__ auto read(int row, int column, int /*part_width*/) const { return run_at(x[row] + column); }
  __device__ void give(const Run& input, Run (&y)[kParts]) const { y[0] = input; }
};

struct Gating {
  static constexpr int kParts = 1;
  static constexpr int kResidentBlocks = 4;
  Matrix<Bf16> gate_up;
  GluShape shape;

  struct Inputs {
    Run gate;
    Run up;
  };

  explicit Gating(const auto& op) : gate_up(op.gate_up), shape(op.shape) {}

  __device__ Inputs read(int row, int column, int part_width) const {
    return {run_at(gate_up[row] + column), run_at(gate_up[row] + part_width + column)};
  }
  __device__ Gated<kRun> gated(const Inputs& in) const {
    return {in.gate.widened(), in.up.widened(), {shape.slope, shape.limit, shape.shift}};
  }
  __device__ void give(const Inputs& in, Run (&y)[kParts]) const { y[0] = Run(gated(in).value()); }
};

struct GatingGrad {
  static constexpr int kParts = 2;
#if __CUDA_ARCH__ == 1000
  static constexpr int kResidentBlocks = 2;  // Its code needs more registers than a third would leave.
#else
  static constexpr int kResidentBlocks = 3;
#endif
  Gating forward;
  Matrix<Bf16> d_gated;

  struct Inputs {
    Gating::Inputs forward;
    Run d_gated;
  };

  explicit GatingGrad(const GluGrad& op) : forward(op), d_gated(op.d_out) {}

  __device__ Inputs read(int row, int column, int part_width) const {
    return {forward.read(row, column, part_width), run_at(d_gated[row] + column)};
  }
  __device__ void give(const Inputs& in, Run (&y)[kParts]) const {
    const Gated<kRun> gated = forward.gated(in.forward);
    y[0] = Run(gated.d_gate(in.d_gated.widened()));
    y[1] = Run(gated.d_up(in.d_gated.widened()));
  }
};

struct Target {
  Fp8* out;
  Fp8* transposed;
  int rows;
  int width;

  explicit Target(const Cast& op)
      : out(op.out.data<Fp8>()), transposed(op.transposed.data<Fp8>()), rows(op.x.rows), width(op.x.cols) {}
};

// Four words as a 4 x 4 matrix of bytes, transposed.
__device__ __forceinline__ void transpose_bytes(uint32_t (&words)[kQuad]) {
  const uint32_t low[] = {__byte_perm(words[0], words[1], 0x5140), __byte_perm(words[2], words[3], 0x5140)};
  const uint32_t high[] = {__byte_perm(words[0], words[1], 0x7362), __byte_perm(words[2], words[3], 0x7362)};
  words[0] = __byte_perm(low[0], low[1], 0x5410);
  words[1] = __byte_perm(low[0], low[1], 0x7632);
  words[2] = __byte_perm(high[0], high[1], 0x5410);
  words[3] = __byte_perm(high[0], high[1], 0x7632);
}

// A tile's transpose. A line's 16-byte pieces are permuted by its run, to spread a wave's writes over banks.
struct TurnedTile {
  alignas(16) uint32_t words[kSide][kQuads];

  __device__ uint32_t& at(int column, int quad) { return words[column][quad ^ (column / kRun % 8 * 4)]; }
};

// Returns the largest magnitude that this thread has met, as a float's bits, which rank a NaN highest.
template <class Source>
__device__ __forceinline__ uint32_t cast_tiles(const Source& source, const Target& target, float scale) {
  constexpr int kParts = Source::kParts;
  __shared__ TurnedTile turned[kParts];
  const float shrink = 1 / scale;
  const int part_width = target.width / kParts;
  const int tiles_in_row = (part_width + kSide - 1) / kSide;
  const int tiles = (target.rows + kSide - 1) / kSide * tiles_in_row;
  uint32_t largest_pair = 0;

  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int first_row = tile / tiles_in_row * kSide;
    const int first_column = tile % tiles_in_row * kSide;
    const int my_column = threadIdx.x % kRunsInRow * kRun;
    const int column = first_column + my_column;
#pragma unroll 1
    for (int quad = threadIdx.x / kRunsInRow; quad < kQuads; quad += kThreads / kRunsInRow) {
      const int row = first_row + quad * kQuad;
      if (row >= target.rows || column >= part_width) break;
      decltype(source.read(0, 0, 0)) inputs[kQuad];
#pragma unroll
      for (int i = 0; i < kQuad; ++i) inputs[i] = source.read(row + i, column, part_width);

      uint32_t codes[kParts][2][kQuad];  // Each half of a run, by row.
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        Run y[kParts];
        source.give(inputs[i], y);
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          for (const uint32_t pair : y[part].items)
            largest_pair = max_of_halves(largest_pair, pair & 0x7fff7fffU);
          const Floats<kRun> v = y[part].widened() * shrink;
          const uint2 run = {codes[part][0][i] = pack_fp8(v[0], v[1], v[2], v[3]),
                             codes[part][1][i] = pack_fp8(v[4], v[5], v[6], v[7])};
          const int64_t at = int64_t{row + i} * target.width + part * part_width + column;
          if (target.out != nullptr) *reinterpret_cast<uint2*>(target.out + at) = run;
        }
      }
      if (target.transposed == nullptr) continue;
#pragma unroll
      for (int half = 0; half < 2 * kParts; ++half) {
        auto& words = codes[half / 2][half % 2];
        transpose_bytes(words);
#pragma unroll
        for (int i = 0; i < kQuad; ++i)
          turned[half / 2].at(my_column + half % 2 * kQuad + i, quad) = words[i];
      }
    }
    if (target.transposed == nullptr) continue;

    constexpr int kPieces = kSide / sizeof(uint4);  // Of a line.
    const int my_row = threadIdx.x % kPieces * sizeof(uint4);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kParts * kSide; i += kThreads / kPieces) {
      const int line = i % kSide + threadIdx.x / kPieces;
      if (first_column + line >= part_width || first_row + my_row >= target.rows) continue;
      const int64_t at =
          int64_t{i / kSide * part_width + first_column + line} * target.rows + first_row + my_row;
      *reinterpret_cast<uint4*>(target.transposed + at) =
          reinterpret_cast<const uint4&>(turned[i / kSide].at(line, my_row / kQuad));
    }
    __syncthreads();
  }
  return max(largest_pair << 16, largest_pair & 0xffff0000U);
}

// What the first launch leaves for the second.
struct Attempt {
  static constexpr int kMostBlocks = 1024;
  float scale;
  uint32_t largest[kMostBlocks];
};

__device__ __forceinline__ uint32_t largest_in_block(uint32_t bits) {
  return block_reduce(bits, [](uint32_t a, uint32_t b) { return max(a, b); });
}

template <class Source>
__global__ void __launch_bounds__(kThreads, Source::kResidentBlocks)
    cast_by_guess(Source source, Target target, const float* guess, Attempt* attempt) {
  begin_kernel();
  const uint32_t largest = largest_in_block(cast_tiles(source, target, *guess));
  if (threadIdx.x > 0) return;
  attempt->largest[blockIdx.x] = largest;
  if (blockIdx.x == 0) attempt->scale = *guess;
}

template <class Source>
__global__ void __launch_bounds__(kThreads, Source::kResidentBlocks)
    cast_if_wrong(Source source, Target target, const Attempt* attempt, float* scale, float* guess) {
  begin_kernel();
  uint32_t largest = 0;
  for_my_columns<1>(gridDim.x, [&](int block) { largest = max(largest, attempt->largest[block]); });
  const float true_scale = tensor_scale(__uint_as_float(largest_in_block(largest)));
  if (blockIdx.x == 0 && threadIdx.x == 0) *scale = *guess = true_scale;
  if (true_scale != attempt->scale) cast_tiles(source, target, true_scale);
}

template <class Source>
Kernel bind_cast(const char* name, const Device& device, const auto& source, const Cast& op) {
  // Every block gets the same number of tiles, or one fewer.
  const int64_t tiles = ceil_div(op.x.rows, kSide) * ceil_div(op.x.cols / Source::kParts, kSide);
  const int64_t resident = std::min(Source::kResidentBlocks * device.multiprocessors, +Attempt::kMostBlocks);
  const Grid grid{blocks(ceil_div(tiles, ceil_div(tiles, resident))), kThreads};
  return in_turn(
      sizeof(Attempt),
      {bind_kernel(name, device, cast_by_guess<Source>, grid, source, op, op.guess, Workspace{}),
       bind_kernel(name, device, cast_if_wrong<Source>, grid, source, op, Workspace{}, op.scale, op.guess)});
}

}  // namespace

Kernel prepare(const Device& device, const Cast& op) { return bind_cast<Plain>("cast", device, op, op); }

Kernel prepare(const Device& device, const GluCast& op) {
  return op.glu.gate_up ? bind_cast<Gating>("swiglu_cast", device, op.glu, op.cast)
                        : bind_cast<GatingGrad>("swiglu_grad_cast", device, op.glu_grad, op.cast);
}

}  // namespace tonic::gpu
