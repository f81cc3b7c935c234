#pragma once

// The frame of the mma.sync attention kernels. A block of four warps keeps some rows in shared memory, and
// streams the other side past them. Heads are padded with zeros to 64, 128, 256 or 512 columns.
//
// These kernels are bound by reading their operands from shared memory, so a warp takes as many rows as its
// registers can hold the results of. Where they cannot hold those of 16, several warps take the same rows.
// Each finds all their scores, and sums its own share of the columns.

#include "backend/gpu/cuda/attention/online_softmax.cuh"
#include "backend/gpu/cuda/ptx/mma.cuh"

namespace tonic::gpu::mma_attention {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWave;

template <class Build>
void for_mma_head(const AttentionProblem& problem, const Build& build) {
  for_head_type<64, 128, 256, 512>(problem, build);
}

// How a block's warps divide the rows that it keeps, if each row has kSums results of kDim columns.
template <int kDim, int kSums = 1>
struct WarpShare {
  static constexpr int kColumns = std::min(kDim, kMostColumns / kSums);
  static constexpr int kRows = 2 * kSums * kColumns <= kMostColumns ? 32 : 16;
  static constexpr unsigned kWarpsInRow = kDim / kColumns;
  static constexpr int kBlockRows = kWarps / kWarpsInRow * kRows;

  __device__ static int first_row() { return wave_index() / kWarpsInRow * kRows; }
  __device__ static int first_column() { return wave_index() % kWarpsInRow * kColumns; }

  // address(row) is where a row's first column goes. A warp that has its rows of the kept tile to itself has
  // done with them, and stores by way of them.
  template <class T, class Address>
  __device__ __forceinline__ static void store(const WarpTile<kRows, kColumns>& results,
                                               SharedTile<T, kBlockRows, kDim>& kept, int count, int dim,
                                               Address address) {
    if constexpr (kWarpsInRow == 1) {
      store_rows(results, reinterpret_cast<SharedRow<kDim / 2, T>*>(kept.chunks[first_row()]), count, dim,
                 address);
    } else {
      store_rows(results, count, dim - first_column(),
                 [&](int row) { return address(row) + first_column(); });
    }
  }
};

// A condition that is the same for all lanes, in a form that tells the compiler so. Otherwise every shuffle
// after a branch on it gets a second path for lanes that have parted, which costs registers.
__device__ __forceinline__ bool uniformly(bool condition) { return __any_sync(~0U, condition); }

// Like TileList::for_mine(), but calls visit(Plan(op, tile)), after a barrier. A warp's plan is whatever it
// needs to know of its tile. That stays in shared memory, since these kernels have no register to spare.
template <class Plan, class Operands, class Visit>
__device__ __forceinline__ void for_my_tiles(const Operands& op, const TileList& tiles, Visit visit) {
  __shared__ struct alignas(16) {
    std::byte plan[sizeof(Plan)];
    int next;
  } of_warp[kWarps];
  auto& [plan, next] = of_warp[wave_index()];
  if (lane_index() == 0) next = blockIdx.y;
  __syncwarp();
  while (uniformly(next < tiles.count())) {
    __syncthreads();
    if (opaque(threadIdx.x) % kWave == 0) new (plan) Plan(op, tiles[std::exchange(next, next + gridDim.y)]);
    __syncwarp();
    visit(*reinterpret_cast<const Plan*>(plan));
  }
}

// Starts filling a tile with the rows from `first` on, of which those from `end` on become zeros, whatever
// memory holds. rows_from(position) gives HeadRows, and is asked once for each warp's share.
template <class Rows, class RowsFrom>
__device__ __forceinline__ void start_copy(Rows& tile, int first, int end, int dim, RowsFrom rows_from) {
  const int mine = first + Rows::template my_first_row<kWarps>();
  const auto source = rows_from(max(min(mine, end - 1), 0));
  tile.template start_copy<kWarps>(end - mine, dim, source.first, source.stride);
}

// Which blocks of the other side a warp's rows see, so that most need no mask and some no work.
class Seen {
 public:
  // What the first and the last of the rows see.
  __device__ Seen(const Span& by_first, const Span& by_last, bool has_rows, bool has_mask)
      : any_{by_first.first, has_rows ? by_last.end : 0}, all_{by_last.first, has_mask ? 0 : by_first.end} {}

  __device__ bool any_of(int first, int count) const {
    return uniformly(first < any_.end && first + count > any_.first);
  }
  __device__ bool all_of(int first, int count) const {
    return uniformly(first >= all_.first && first + count <= all_.end);
  }

 private:
  Span any_;
  Span all_;
};

}  // namespace tonic::gpu::mma_attention
