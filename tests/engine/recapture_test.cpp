#include <gtest/gtest.h>

#include "backend/open.h"
#include "engine/generate.h"
#include "engine/model_runner.h"
#include "ops/communicator.h"

namespace tonic {
namespace {

// The first of two ranks. It exchanges nothing, and is asked about recapturing once for each new program.
class RankWithAPeer final : public Communicator {
 public:
  RankWithAPeer() : Communicator(0, 2) {}

  Kernel prepare(const Collective& op) override {
    return {"none", [op](std::byte* /*workspace*/) {
              if (op.kind == Collective::Kind::all_gather) std::memset(op.whole.data(), 0, op.whole.bytes());
            }};
  }

  bool agree_to_recapture(bool wishes_to) override {
    ++programs_built;
    return wishes_to || peer_wishes_to;
  }

  int programs_built = 0;
  bool peer_wishes_to = false;
};

TEST(Recapture, ARankDropsItsProgramsWhenAnotherDoes) {
  const LayerSpec layer{.mixer = AttentionSpec{.heads = 2, .kv_heads = 2, .head_dim = 8},
                        .feed_forward = {.intermediate = 32}};
  const std::unique_ptr<Backend> backend = open_backend("cpu", 1);
  RankWithAPeer rank;
  Model model(*backend, {.vocabulary = 11, .hidden = 16, .context = 16, .layers = {layer}},
              {.tensor_parallel = &rank});
  model.allocate();
  ModelRunner runner(model, {.prefix_cache = false});
  const auto programs_for_prompt = [&](size_t length) {
    rank.programs_built = 0;
    generate(runner, {.prompt = std::vector<int32_t>(length), .max_tokens = 1},
             [](const Update&) { return true; });
    return rank.programs_built;
  };

  EXPECT_EQ(programs_for_prompt(1), 1);
  EXPECT_EQ(programs_for_prompt(2), 1);
  EXPECT_EQ(programs_for_prompt(1), 0);
  rank.peer_wishes_to = true;
  EXPECT_EQ(programs_for_prompt(3), 1);
  EXPECT_EQ(programs_for_prompt(1), 1);
}

}  // namespace
}  // namespace tonic
