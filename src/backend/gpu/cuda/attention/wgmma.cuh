#pragma once

// The frame of the wgmma attention kernels. One block stays on each multiprocessor and works through (tile,
// head) pairs. Its producer warps run ahead, across pairs too, and its two consumer warpgroups take 64 of
// a tile's rows each. Where a warpgroup's registers cannot hold the results of 64 rows, the two take the
// same rows and divide the results, and each half of a tile makes a pair of its own.
//
// The kernels are built for heads of 64, 96, 128, 256 and 512. TMA pads the others with zeros.

#include "backend/gpu/cuda/attention/online_softmax.cuh"
#include "backend/gpu/cuda/ptx/wgmma.cuh"

namespace tonic::gpu {

template <class Build>
void for_wgmma_head(const AttentionProblem& problem, const Build& build) {
  for_head_type<64, 96, 128, 256, 512>(problem, build);
}

// These heads leave shared memory to spare.
template <int kDim>
constexpr bool kIsNarrow = kDim <= 128;

struct HeadBoxes {
  HeadTensor heads;
  int tokens;
  int abreast;
};

// For filling a BoxTile of kDim columns.
template <int kDim>
HeadBoxes head_boxes(const HeadTensor& heads, int tokens) {
  return {heads, tokens, BoxTile<kGroupRows, kDim>::kBoxes};
}

// Describes 16-bit queries, keys or values to the copy engine, which brings one head of some consecutive
// tokens as boxes abreast. Tokens past HeadLayout::length and columns past the head's end read as zero. As in
// a TensorMap, that is one copy if the boxes divide the head evenly.
struct HeadMap {
  CUtensorMap map;
  unsigned length;
  bool boxes_divide_head;

  explicit HeadMap(const HeadBoxes& boxes) : length(boxes.heads.layout.length) {
    const auto& [tensor, layout, rows, heads, dim] = boxes.heads;
    const int64_t element = size_of(tensor.dtype);
    boxes_divide_head = dim * element % kBoxBytes == 0;
    const int64_t width = boxes_divide_head ? kBoxBytes : dim * element;
    map = encode_map(
        tensor,
        {{.extent = layout.length, .stride = layout.token * element, .box = boxes.tokens},
         {.extent = dim * element / width, .stride = width, .box = boxes_divide_head ? boxes.abreast : 1},
         {.extent = heads, .stride = layout.head * element},
         {.extent = rows / layout.length, .stride = layout.sequence * element}},
        width);
  }
};

constexpr int kConsumerGroups = Tile::kRows / kGroupRows;
constexpr int kConsumerThreads = kConsumerGroups * kWarpgroup;
constexpr int kConsumerWarps = kConsumerThreads / kWave;
constexpr int kBlockThreads = kConsumerThreads + kWarpgroup;

// How the consumer warpgroups divide a pair, if each of its rows has kResults sums.
template <int kResults>
struct GroupShare {
  static constexpr bool kSameRows = kResults > kMostColumns;
  static constexpr int kColumns = std::min(kResults, kMostColumns);
  static constexpr int kRowSets = kSameRows ? 1 : kConsumerGroups;
  static constexpr int kPairRows = kRowSets * kGroupRows;

  int group;

  __device__ int row_set() const { return kSameRows ? 0 : group; }
  __device__ int first_column() const { return kSameRows ? group * kColumns : 0; }
  __device__ int first_row_of_warp() const { return 16 * (kSameRows ? wave_index() % 4 : wave_index()); }
};

// Like a RingBuffer of what the warpgroups keep of a pair while the other side streams past. Each set of rows
// comes and goes alone, so that one warpgroup's next rows arrive while the other is at work.
template <class Item, class Share, int kRounds>
class KeptRows {
 public:
  __device__ void init() {
    for (auto& pipeline : pipelines_) {
      for (int stage = 0; stage < kRounds; ++stage) pipeline.init(stage, kConsumerThreads / Share::kRowSets);
    }
  }

  __device__ Slot<Item> reserve(unsigned round, Share share) {
    return {item(round, share), pipelines_[share.row_set()].acquire(PipelineState::after(round, kRounds))};
  }

  __device__ Item& receive(unsigned round, Share share) {
    pipelines_[share.row_set()].wait(PipelineState::after(round, kRounds));
    return item(round, share);
  }

  __device__ void release(unsigned round, Share share) {
    pipelines_[share.row_set()].release(round % kRounds);
  }

 private:
  __device__ Item& item(unsigned round, Share share) { return items_[share.row_set()][round % kRounds]; }

  Item items_[Share::kRowSets][kRounds];
  Pipeline<kRounds> pipelines_[Share::kRowSets];
};

// Stores the consumer warps' results by way of shared memory, which is a little faster, if there is room.
template <class T, int kDim>
struct Staging {
  template <int kColumns, class Address>
  __device__ __forceinline__ void store(const WarpTile<16, kColumns>& results, int count, int width,
                                        Address address) {
    store_rows(results, count, width, address);
  }
};

template <class T, int kDim>
  requires kIsNarrow<kDim>
struct Staging<T, kDim> {
  SharedRow<kDim % 64 == 0 ? 64 : 32, T> rows[kConsumerWarps][16];

  template <class Address>
  __device__ __forceinline__ void store(const WarpTile<16, kDim>& results, int count, int width,
                                        Address address) {
    store_rows(results, rows[wave_index()], count, width, address);
  }
};

// One head's tokens from a row on, as the copy engine finds them.
class HeadSource {
 public:
  __device__ HeadSource(const HeadMap& map, unsigned row)
      : map_(map), token_(row % map.length), sequence_(row / map.length) {}

  // These are by one thread.
  template <int kRows, int kDim>
  __device__ void start_copy(BoxTile<kRows, kDim>& target, int token, int head, Barrier& landed) const {
    for_copies<kDim>([&](int box) {
      asm volatile(
          "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%2, %3, 0, %4, %5}], [%6];" ::"r"(shared_address(target.boxes[box])),
          "l"(&map_.map), "r"(box * kBoxBytes), "r"(token_ + token), "r"(head), "r"(sequence_),
          "r"(shared_address(&landed))
          : "memory");
    });
  }

  template <int kDim>
  __device__ void prefetch(int token, int head) const {
    for_copies<kDim>([&](int box) {
      asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, 0, %3, %4}];" ::"l"(&map_.map),
                   "r"(box * kBoxBytes), "r"(token_ + token), "r"(head), "r"(sequence_));
    });
  }

 private:
  template <int kDim, class Copy>
  __device__ __forceinline__ void for_copies(Copy copy) const {
    copy(0);
#pragma unroll 1
    for (int box = 1; box < (map_.boxes_divide_head ? 1 : BoxTile<kGroupRows, kDim>::kBoxes); ++box)
      copy(box);
  }

  const HeadMap& map_;
  int token_;
  int sequence_;
};

struct Pair {
  Tile tile;
  int head;

  __device__ explicit operator bool() const { return head >= 0; }
};

// The order in which pairs are handed out. The tiles go by once for each band of heads, and a band is as wide
// as lets the L2 cache hold all that its pairs stream from one sequence.
struct TileScheduler {
  static constexpr int kBandBytes = 16 << 20;

  unsigned* taken;  // A counter, zero at the launch.
  int heads;
  int band_tokens;  // Over the longest sequence's length, this is the width of a band.
  bool of_keys;

  struct Of {
    Tensor counter;
    Heads heads;
    bool keys;
    int column_parts = 1;  // Each counts as a head.
  };

  // A query head streams its share of a key and a value, and a key head all of its queries and their d_out.
  explicit TileScheduler(const Of& of)
      : taken(of.counter.data<unsigned>()),
        heads((of.keys ? of.heads.kv : of.heads.query) * of.column_parts),
        band_tokens(int64_t{kBandBytes} / (2 * sizeof(Bf16) * of.heads.dim) * heads /
                    (of.keys ? of.heads.query : of.heads.kv)),
        of_keys(of.keys) {}

  // A pair has up to kRows of a tile, and so may have none.
  template <int kRows>
  __device__ Pair pair(const TileList& tiles, unsigned index) const {
    constexpr int kParts = Tile::kRows / kRows;
    const unsigned count = tiles.count() * kParts;
    if (index >= count * heads) return {.head = -1};
    const unsigned band = min(max(band_tokens / tiles[0].end_position, 1), heads);
    const unsigned missing =
        (band - heads % band) % band;  // From the first: a narrow band would end unevenly.
    const unsigned end_head = (index / count + missing) / band * band + band - missing;
    const unsigned width = min(band, end_head);
    const unsigned first_head = end_head - width;
    index -= first_head * count;
    const Tile tile = tiles[index / width / kParts];
    return {part_of(of_keys ? mirrored(tile) : tile, index / width % kParts * kRows, kRows),
            static_cast<int>(first_head + index % width)};
  }
};

// The first producer warp claims pairs, each when it has started the last one's copies, and the block's other
// warps follow it. Who computes a pair has no bearing on the result.
class Schedule {
 public:
  __device__ void init(int producer_warps) { pairs_.init(kConsumerThreads + (producer_warps - 1) * kWave); }

  template <int kRows, class Visit>
  __device__ __forceinline__ void lead(const TileScheduler& scheduler, const TileList& tiles, Visit visit) {
    for (unsigned round = 0, index = blockIdx.x;;) {
      const Pair pair = scheduler.pair<kRows>(tiles, index);
      if (!pair || pair.tile.rows > 0) {
        const auto slot = pairs_.reserve(round);
        if (lane_index() == 0) {
          slot.item = pair;
          slot.filled.arrive();
        }
        if (!pair) return;
        visit(pair, round++);
      }
      if (lane_index() == 0) index = gridDim.x + atomicAdd(scheduler.taken, 1);
      index = shuffle(index, 0);
    }
  }

  __device__ Pair follow(unsigned round) {
    const Pair pair = pairs_.receive(round);
    pairs_.release(round);
    return pair;
  }

  template <class Visit>
  __device__ __forceinline__ void follow_all(Visit visit) {
    for (unsigned round = 0; const Pair pair = follow(round); ++round) visit(pair, round);
  }

 private:
  RingBuffer<Pair, 2> pairs_;
};

template <int kCount>
__global__ void clear_counters(unsigned* counters) {
  begin_kernel();
  if (threadIdx.x < kCount) counters[threadIdx.x] = 0;
}

// Counters for kCount schedulers, as rows.
template <int kCount>
Tensor add_counters(Steps& steps, const Device& device) {
  const Tensor counters = steps.scratch(DType::i32, kCount, 1);
  steps.add(bind_kernel("clear_counters", device, clear_counters<kCount>, {blocks(1), kWave}, counters));
  return counters;
}

// What comes before is our own kernel, so the launch may always overlap it.
template <class Layout, class Function, class... Arguments>
Kernel bind_persistent(const char* name, Device device, Function kernel, const Arguments&... arguments) {
  static_assert(sizeof(Layout) + kBoxAlignment <= 227 << 10);
  device.overlaps = true;
  const Grid grid{blocks(device.multiprocessors), kBlockThreads, sizeof(Layout) + kBoxAlignment};
  return bind_kernel(name, device, kernel, grid, arguments...);
}

// Splits the block into its roles, once the layout's barriers are ready. The producers hand their spare
// registers over.
template <int kProducerRegisters, class Layout, class Lead, class Follow, class Consume>
__device__ __forceinline__ void specialise(Layout& shared, Lead lead, Follow follow, Consume consume,
                                           int producer_warps = 2) {
  constexpr int kConsumerRegisters = (504 - kProducerRegisters) / kConsumerGroups / 8 * 8;
  if (threadIdx.x == 0) {
    shared.init();
    shared.schedule.init(producer_warps);
  }
  __syncthreads();
  begin_kernel();
  if (const int group = warpgroup_index(); group == kConsumerGroups) {
    yield_registers<kProducerRegisters>();
    if (wave_index() == kConsumerWarps) lead();
    if (wave_index() > kConsumerWarps && wave_index() < kConsumerWarps + producer_warps) follow();
  } else {
    claim_registers<kConsumerRegisters>();
    consume(group);
  }
}

}  // namespace tonic::gpu
