#pragma once

// Hopper's asynchronous machinery: barriers that count bytes, the tensor copy engine, and wgmma.

#include <type_traits>

#include "backend/gpu/cuda/tensor_map.h"
#include "backend/gpu/floats.cuh"

namespace tonic::gpu {

constexpr int kWarpgroup = 4 * kWave;

// A phase completes when the expected arrivals, and any bytes that they announced, are in.
class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Phases count from zero. Only the current one or the one before may be waited for.
  __device__ void wait(int phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
        "@!done bra retry; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }

 private:
  uint64_t state_;
};

// A box in shared memory starts on a multiple of this, the period of its swizzle.
constexpr int kBoxAlignment = 8 * kBoxBytes;

enum class Reuse : uint64_t {  // L2 eviction policies.
  never = 0x12f0000000000000,
  normal = 0x1000000000000000,
};

// Starts copying the box at (row, byte_column) to a shared address. Its bytes count towards `landed`.
__device__ __forceinline__ void copy_box(uint32_t target, const TensorMap& source, int row, int byte_column,
                                         Barrier& landed, Reuse reuse = Reuse::normal) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&source), "r"(byte_column), "r"(row), "r"(shared_address(&landed)),
      "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

// One wgmma consumes this many bytes of each row of its operands.
constexpr int kStepBytes = 32;

// How wgmma finds an operand that starts at a shared address within a box.
__device__ __forceinline__ uint64_t box_descriptor(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{kBoxAlignment / 16} << 32;
  return kSwizzle128 | kEightRows | address / 16;
}

// wgmma names each of its accumulator's registers, and its first three operands come before them here.
#define TONIC_REGISTERS_8 "%3, %4, %5, %6, %7, %8, %9, %10"
#define TONIC_REGISTERS_16 TONIC_REGISTERS_8 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define TONIC_REGISTERS_32 \
  TONIC_REGISTERS_16 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define TONIC_REGISTERS_64                                                                                 \
  TONIC_REGISTERS_32                                                                                       \
  ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, " \
  "%55"                                                                                                    \
  ", %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"
#define TONIC_VALUES_4(at) "+f"(values[at]), "+f"(values[at + 1]), "+f"(values[at + 2]), "+f"(values[at + 3])
#define TONIC_VALUES_8(at) TONIC_VALUES_4(at), TONIC_VALUES_4(at + 4)
#define TONIC_VALUES_16(at) TONIC_VALUES_8(at), TONIC_VALUES_8(at + 8)
#define TONIC_VALUES_32(at) TONIC_VALUES_16(at), TONIC_VALUES_16(at + 16)
#define TONIC_VALUES_64(at) TONIC_VALUES_32(at), TONIC_VALUES_32(at + 32)
#define TONIC_WGMMA(shape_and_types, count, flags)                                 \
  asm volatile(                                                                    \
      "{ .reg .pred keep; setp.ne.b32 keep, %2, 0;\n"                              \
      "wgmma.mma_async.sync.aligned." shape_and_types " {" TONIC_REGISTERS_##count \
      "}, "                                                                        \
      "%0, %1, keep, " flags "; }"                                                 \
      : "+l"(a), "+l"(b), "+r"(keep), TONIC_VALUES_##count(0))
#define TONIC_WGMMA_OF_WIDTH(cols, count)                               \
  if constexpr (kCols == cols && std::is_same_v<T, Bf16>) {             \
    TONIC_WGMMA("m64n" #cols "k16.f32.bf16.bf16", count, "1, 1, 0, 0"); \
  } else if constexpr (kCols == cols) {                                 \
    TONIC_WGMMA("m64n" #cols "k32.f32.e4m3.e4m3", count, "1, 1");       \
  }

// A 64 x kCols float matrix across a warpgroup.
template <int kCols>
struct GroupTile {
  static constexpr int kRows = 64;
  static constexpr int kCount = kCols / 2;

  Floats<kCount> values{};

  // Where this thread's values[i] lies in the matrix.
  __device__ static int row(int i) { return wave_index() % 4 * 16 + i / 2 % 2 * 8 + lane_index() / 4; }
  __device__ static int col(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  // Starts values[i][j] = a[i] . b[j] over one step, added to what is there if `keep`.
  template <class T>
  __device__ __forceinline__ void add_step(uint64_t a, uint64_t b, int keep){
      TONIC_WGMMA_OF_WIDTH(16, 8) TONIC_WGMMA_OF_WIDTH(32, 16) TONIC_WGMMA_OF_WIDTH(64, 32)
          TONIC_WGMMA_OF_WIDTH(128, 64)}

  // Keeps the compiler from moving ordinary reads and writes of the values across this point.
  __device__ __forceinline__ void pin() {
#pragma unroll
    for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
  }
};

// Between these two, the tiles belong to the tensor cores.
template <class Tiles>
__device__ __forceinline__ void begin_products(Tiles& tiles) {
  for (auto& tile : tiles) tile.pin();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <class Tiles>
__device__ __forceinline__ void finish_products(Tiles& tiles) {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  for (auto& tile : tiles) tile.pin();
}

}  // namespace tonic::gpu
