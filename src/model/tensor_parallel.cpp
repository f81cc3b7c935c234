#include "model/tensor_parallel.h"

#include <numeric>
#include <utility>

#include "core/error.h"
#include "model/sharding.h"

namespace tonic {
namespace {

// This rank's run of `count` items, which go in groups of `group`. With fewer groups than ranks, they repeat.
Cut::Run run_of(int64_t count, int64_t group, const Communicator& ranks) {
  const int64_t groups = count / group;
  const int64_t first = groups * ranks.rank() / ranks.size();
  const int64_t end = std::max(groups * (ranks.rank() + 1) / ranks.size(), first + 1);
  return {first * group, (end - first) * group};
}

// Widths need not come out equal. They keep to whole tiles, and so to MXFP4's blocks, as far as they can.
Cut::Run width_run(int64_t width, const Communicator& ranks) {
  int64_t tile = std::gcd<int64_t>(width, 128);
  const int64_t per_rank = width / ranks.size();
  while (tile > per_rank || (tile > 32 && 8 * tile > per_rank && per_rank % tile != 0)) tile /= 2;
  return run_of(width, tile, ranks);
}

// Each kind of mixer is cut by its heads.

void require_divisible(const AttentionSpec& attention, int ranks) {
  require(
      attention.heads % ranks == 0 && (attention.kv_heads % ranks == 0 || ranks % attention.kv_heads == 0),
      "--tensor-parallel-size {} must divide the model's {} heads, and divide or be a multiple of its {} KV "
      "heads",
      ranks, attention.heads, attention.kv_heads);
}

void require_divisible(const DeltaNetSpec& net, int ranks) {
  require(net.key_heads % ranks == 0, "--tensor-parallel-size {} must divide linear attention's {} key heads",
          ranks, net.key_heads);
}

void keep_own_heads(AttentionSpec& attention, const Communicator& ranks) {
  attention.heads = run_of(attention.heads, 1, ranks).count;
  attention.kv_heads = run_of(attention.kv_heads, 1, ranks).count;
}

void keep_own_heads(DeltaNetSpec& net, const Communicator& ranks) {
  net.key_heads /= ranks.size();
  net.value_heads /= ranks.size();
}

// This rank's run of one of a parameter's segments, or of its columns.
Cut::Run own_run(const LayerSpec& layer, Role role, int64_t width, const Communicator& ranks) {
  if (role == Role::gate_up || role == Role::down || role == Role::shared_gate_up ||
      role == Role::shared_down)
    return width_run(width, ranks);
  return run_of(width, role == Role::qkv ? layer.attention().head_dim : 1, ranks);
}

// Adds up a stack of equal matrices in place, the second half onto the first until one is left.
Tensor emit_folded(Program& program, const Tensor& stack, int64_t count) {
  const int64_t rows = stack.rows / count;
  for (; count > 1; count -= count / 2) {
    const Tensor sums = stack.slice(0, count / 2 * rows);
    program.emit(Add{sums, stack.slice((count - count / 2) * rows, sums.rows), sums});
  }
  return stack.slice(0, rows);
}

// Some columns of a matrix, in blocks that lie `block_stride` elements apart.
struct ColumnBlocks {
  Tensor matrix;
  int64_t first_col = 0;
  int64_t block_stride = 0;
};

void emit_copy(Program& program, const ColumnBlocks& from, const ColumnBlocks& to, int64_t blocks,
               int64_t width) {
  const int64_t rows = to.matrix.rows;
  const auto span = [&](const ColumnBlocks& side) {
    const int64_t count = (rows - 1) * side.matrix.cols + (blocks - 1) * side.block_stride + width;
    return side.matrix.view(side.first_col, 1, count);
  };
  program.emit(Relayout{.source = span(from),
                        .target = span(to),
                        .extents = {1, rows, blocks, width},
                        .source_strides = {0, from.matrix.cols, from.block_stride, 1},
                        .target_strides = {0, to.matrix.cols, to.block_stride, 1}});
}

}  // namespace

void require_divisible(const ModelSpec& spec, int ranks) {
  for (const LayerSpec& layer : spec.layers) {
    std::visit([&](const auto& mixer) { require_divisible(mixer, ranks); }, layer.mixer);
    const FeedForwardSpec& network = layer.feed_forward;
    const int64_t width =
        std::min(network.intermediate, network.shared ? network.shared->intermediate : network.intermediate);
    require(width >= ranks, "--tensor-parallel-size {} is past the intermediate size of {}", ranks, width);
  }
}

ModelSpec rank_spec(ModelSpec spec, const Communicator* ranks) {
  if (ranks == nullptr) return spec;
  require_divisible(spec, ranks->size());
  for (LayerSpec& layer : spec.layers) {
    std::visit([&](auto& mixer) { keep_own_heads(mixer, *ranks); }, layer.mixer);
    FeedForwardSpec& network = layer.feed_forward;
    network.intermediate = width_run(network.intermediate, *ranks).count;
    if (network.shared) network.shared->intermediate = width_run(network.shared->intermediate, *ranks).count;
  }
  return spec;
}

Cut rank_cut(const ModelSpec& spec, const Parameter& parameter, const Communicator* ranks) {
  Cut cut = Cut::whole(parameter.rows, parameter.cols);
  if (ranks == nullptr) return cut;
  const Role role = parameter.role;
  if (role == Role::head && parameter.rows % ranks->size() == 0)
    cut.row_runs = {run_of(parameter.rows, 1, *ranks)};
  if (parameter.layer == kNoLayer) return cut;

  const auto part_of = [&](int64_t width) {
    return own_run(spec.layers[parameter.layer], role, width, *ranks);
  };
  if (parameter.shard_axis == ShardAxis::cols) {
    cut.cols = part_of(parameter.cols);
  } else if (parameter.shard_axis == ShardAxis::rows) {
    cut.row_runs.clear();
    for (int64_t first = 0; first < parameter.rows;) {
      for (const int64_t rows : parameter.segments) {
        cut.row_runs.push_back(part_of(rows));
        cut.row_runs.back().first += std::exchange(first, first + rows);
      }
    }
  } else if ((role == Role::attention_out || role == Role::down) && ranks->rank() > 0) {
    cut.row_runs.clear();  // A bias joins the sum once.
  }
  return cut;
}

// A library's all-reduce sums an element in an order that depends on its place in the buffer, and so on the
// batch. So the ranks only move data, and each adds it up itself: all of it where latency counts, and
// otherwise one slice, which moves no more than a ring would. Both ways give the same bits.
Tensor emit_rank_sum(Program& program, Communicator* ranks, const Tensor& x) {
  constexpr int64_t kFewBytes = 64 << 10;
  if (ranks == nullptr) return x;
  const int size = ranks->size();
  if (size == 2 || x.bytes() <= kFewBytes || x.count() % size != 0)
    return emit_folded(program, emit_stacked(program, *ranks, x), size);

  const Tensor slices = x.view(0, size, x.count() / size);
  const Tensor received =
      program.emit(Collective{ranks, Collective::Kind::all_to_all, slices, program.temporary_like(slices)})
          .part;
  return emit_stacked(program, *ranks, emit_folded(program, received, size)).view(0, x.rows, x.cols);
}

Tensor emit_whole_logits(Program& program, Communicator* ranks, const Tensor& logits, int64_t vocabulary) {
  if (logits.cols == vocabulary) return logits;
  const Tensor stacked = emit_stacked(program, *ranks, logits);
  if (logits.rows == 1) return stacked.view(0, 1, vocabulary);
  const Tensor whole = program.temporary(logits.dtype, logits.rows, vocabulary);
  emit_copy(program, {stacked, 0, logits.count()}, {whole, 0, logits.cols}, ranks->size(), logits.cols);
  return whole;
}

void emit_shared_qk_norm(Program& program, Communicator* ranks, QkvPrepare& op) {
  if (ranks == nullptr || op.q_gain.cols <= op.heads.q_width()) return;
  const Tensor stacked = emit_stacked(program, *ranks, op.qkv);
  const auto normalise = [&](const Tensor& gain, int64_t first_col, int64_t width) {
    const int64_t blocks = gain.cols / width;
    const int64_t holders = ranks->size() / blocks;  // Of each block.
    const Tensor whole = program.temporary(op.qkv.dtype, op.qkv.rows, gain.cols);
    emit_copy(program, {stacked, first_col, holders * op.qkv.count()}, {whole, 0, width}, blocks, width);
    const Norm norm = program.emit(Norm{.x = whole,
                                        .gain = gain,
                                        .out = program.temporary_like(whole),
                                        .eps = op.eps,
                                        .gain_offset = op.gain_offset});
    emit_copy(program, {norm.out, ranks->rank() / holders * width}, {op.qkv, first_col}, 1, width);
  };
  normalise(std::exchange(op.q_gain, {}), 0, op.heads.q_width());
  normalise(std::exchange(op.k_gain, {}), op.heads.q_width(), op.heads.kv_width());
}

}  // namespace tonic
