#include "model/drafter/training.h"

#include <cmath>
#include <numeric>

#include "core/error.h"
#include "model/drafter/emitter.h"
#include "model/mixers.h"

namespace tonic {
namespace {

// How many positions before its anchor a block can see.
int64_t earlier_keys(const ModelSpec& drafter) { return drafter.layers.front().attention().window - 1; }

class BlockEmitter : DrafterEmitter {
 public:
  BlockEmitter(Program& program, const Model& drafter, const Model& target, const BatchInputs& batch,
               const BlockInputs& blocks)
      : DrafterEmitter(program, drafter, target), batch_(batch), blocks_(blocks) {}

  Trunk emit(const Model& target) {
    const Tensor context = features({&blocks_.states, 1});
    const Tensor embedded = rows_of(target.weight(Role::embedding).values, blocks_.tokens);
    program_.end_segment();
    const Tensor hidden =
        layers({embedded}, [&](int layer, const Tensor& x) { return attend(layer, x, context); }).hidden;
    const Tensor markov = markov_embedding(blocks_.previous, blocks_.previous_order);
    const Tensor both = joined(hidden, markov);
    program_.end_segment();
    const Tensor head = rows_of(target.weight(Role::head).values, blocks_.all_tokens);
    return {both, joined(head, model_.values(Role::markov_head)), markov};
  }

 private:
  Tensor rows_of(const EncodedTensor& table, const Tensor& ids) {
    return program_.emit(Gather{.table = table, .indices = ids, .out = activations(ids.rows, spec_.hidden)})
        .out;
  }

  Tensor attend(int layer, const Tensor& x, const Tensor& context) {
    const AttentionSpec& spec = spec_.layers[layer].attention();
    const Heads heads = heads_of(spec);
    const int64_t count = x.rows / spec_.drafter->block()->block;
    const BatchInputs own_batch{.positions = blocks_.positions};
    const Tensor own = MixerEmitter(program_, model_, own_batch, nullptr).emit_qkv(layer, x);
    const Tensor earlier = MixerEmitter(program_, model_, batch_, nullptr).emit_qkv(layer, context);

    // Seen as a row for each block, the two sets of keys or values lie side by side.
    const auto for_each_block = [&](int32_t first_column) {
      const Splice::Columns columns{.width = heads.kv_width(), .from = first_column};
      const Gather copies{spliced(earlier, columns), blocks_.key_rows, blocks_.key_order,
                          activations(blocks_.key_rows.rows, columns.width),
                          static_cast<int32_t>(context.rows - 1)};
      const auto by_block = [&](const Tensor& rows) { return rows.view(0, count, rows.count() / count); };
      const Tensor before = program_.emit(copies).out;
      const Tensor all = joined(by_block(before), by_block(spliced(own, columns)));
      return all.view(0, blocks_.key_mask.rows, columns.width);
    };
    const Attend op{.q = spliced(own, {.width = heads.q_width()}),
                    .k = for_each_block(heads.q_width()),
                    .v = for_each_block(heads.q_width() + heads.kv_width()),
                    .key_mask = blocks_.key_mask,
                    .out = activations(x.rows, heads.q_width()),
                    .log_sums = wide(x.rows, heads.query),
                    .sequences = count,
                    .heads = heads,
                    .scale = static_cast<float>(1 / std::sqrt(spec.head_dim)),
                    .causal = true,
                    .window = static_cast<int32_t>(spec.window)};
    return program_.emit(op).out;
  }

  const BatchInputs& batch_;
  const BlockInputs& blocks_;
};

}  // namespace

BlockBatch::BlockBatch(Pool& pool, const Model& drafter, int64_t rows) : drafter_(drafter) {
  const ModelSpec& spec = drafter.spec();
  const int64_t block = spec.drafter->block()->block;
  const int64_t count = rows / block;
  require(count > 0, "a sequence of {} tokens is too short for a block of {}", rows, block);
  const auto column = [&](int64_t length) { return pool.add(DType::i32, length, 1); };
  inputs_ = {.states = pool.add(drafter.format().activations, rows, spec.drafter->tap_count() * spec.hidden),
             .source_rows = column(count * block),
             .tokens = column(count * block),
             .positions = column(count * block),
             .previous = column(count * block),
             .previous_order = column(count * block),
             .key_rows = column(count * earlier_keys(spec)),
             .key_order = column(count * earlier_keys(spec)),
             .key_mask = pool.add(DType::u8, count * (earlier_keys(spec) + block), 1),
             .all_tokens = column(spec.vocabulary)};
}

// No block sees the batch's last row, so that one stands in for hidden keys, and takes no gradient.
void BlockBatch::upload(std::span<const Piece> pieces, std::vector<int32_t>& targets) const {
  const BlockDrafting& drafting = *drafter_.spec().drafter->block();
  const int64_t window = earlier_keys(drafter_.spec());
  const int64_t rows = inputs_.tokens.rows;
  std::vector<int32_t> source_rows(rows);
  std::vector<int32_t> tokens(rows, drafting.mask_token);
  std::vector<int32_t> positions(rows);
  std::vector<int32_t> previous(rows);
  std::vector<int32_t> own_targets(targets.size(), -1);
  std::vector<int32_t> key_rows(inputs_.key_rows.rows, static_cast<int32_t>(inputs_.states.rows - 1));
  std::vector<uint8_t> key_mask(inputs_.key_mask.rows, 1);

  int64_t block = 0;
  for (int32_t first_row = 0; const Piece& piece : pieces) {
    const auto length = static_cast<int32_t>(piece.tokens.size());
    for (int32_t anchor = 0; anchor < length;
         anchor += targets[first_row + anchor] < 0 ? 1 : drafting.block) {
      if (targets[first_row + anchor] < 0) continue;
      require((block + 1) * drafting.block <= rows, "a batch has more blocks than fit in its rows");
      tokens[block * drafting.block] = piece.tokens[anchor];
      for (int32_t position = anchor; position < std::min<int64_t>(anchor + drafting.block, length);
           ++position) {
        const int64_t row = block * drafting.block + position - anchor;
        source_rows[row] = first_row + position;
        positions[row] = position;
        previous[row] = piece.tokens[position];
        own_targets[row] = targets[first_row + position];
      }
      const int64_t seen = std::min<int64_t>(anchor, window);
      const auto keys_end = key_rows.begin() + (block + 1) * window;
      std::iota(keys_end - seen, keys_end, first_row + anchor - seen);
      std::fill_n(key_mask.begin() + block * (window + drafting.block), window - seen, 0);
      ++block;
    }
    first_row += length;
  }
  targets = std::move(own_targets);

  std::vector<int32_t> all_tokens(inputs_.all_tokens.rows);
  std::iota(all_tokens.begin(), all_tokens.end(), 0);
  Backend& backend = drafter_.backend();
  backend.upload(inputs_.source_rows, source_rows.data());
  backend.upload(inputs_.tokens, tokens.data());
  backend.upload(inputs_.positions, positions.data());
  backend.upload(inputs_.previous, previous.data());
  backend.upload(inputs_.previous_order, rows_in_order_of(previous).data());
  backend.upload(inputs_.key_rows, key_rows.data());
  backend.upload(inputs_.key_order, rows_in_order_of(key_rows).data());
  backend.upload(inputs_.key_mask, key_mask.data());
  backend.upload(inputs_.all_tokens, all_tokens.data());
}

Program target_states_program(const Model& drafter, const Model& target, const BatchInputs& batch,
                              const BlockInputs& blocks, const Tensor& hidden) {
  Program program;
  Taps taps = taps_for(drafter.spec(), target.spec());
  const Tensor last = emit_decoder(program, target, batch, nullptr, &taps);
  program.emit(
      Gather{.table = last, .indices = blocks.source_rows, .out = hidden.slice(0, blocks.source_rows.rows)});
  program.emit(Convert{DrafterEmitter(program, drafter, target).joined_states(taps.states), blocks.states});
  return program;
}

Trunk emit_blocks(Program& program, const Model& drafter, const Model& target, const BatchInputs& batch,
                  const BlockInputs& blocks) {
  return BlockEmitter(program, drafter, target, batch, blocks).emit(target);
}

}  // namespace tonic
