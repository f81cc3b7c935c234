#include "train/run/recipe.h"

#include "checkpoint/presets.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"

namespace tonic {
namespace {

Recipe from_yaml(std::string_view text, const std::string& arch = "") {
  const ScratchFolder folder;
  write_file(folder / "run.yaml", text);
  return read_recipe(folder / "run.yaml", arch);
}

TEST(Recipe, EveryPresetHasSettingsThatFitIt) {
  const std::string names = preset_names() + ", ";
  for (size_t begin = 0, end = 0; (end = names.find(", ", begin)) != std::string::npos; begin = end + 2) {
    const Recipe recipe = read_recipe(names.substr(begin, end - begin), "");
    EXPECT_GT(recipe.settings.lr, 0);
    EXPECT_LE(recipe.settings.seq_len, recipe.model.spec.context);
  }
}

TEST(Recipe, ShippedConfigurationsLoad) {
  int count = 0;
  for (const auto& file : std::filesystem::directory_iterator(TONIC_CONFIGS)) {
    EXPECT_FALSE(read_recipe(file.path(), "").model.spec.layers.empty());
    ++count;
  }
  EXPECT_GT(count, 0);
}

TEST(Recipe, OnlyPretrainingTakesMuonUnasked) {
  const Recipe preset = read_recipe("small", "");
  EXPECT_EQ(preset.settings.optimizer, "muon");
  EXPECT_EQ(from_yaml("preset: small").settings.optimizer, "muon");
  EXPECT_EQ(fine_tuning_recipe(preset.model, false).settings.optimizer, "adamw");
}

TEST(Recipe, YamlOverridesItsPreset) {
  const std::string yaml =
      "\xEF\xBB\xBF# A comment\r\npreset: small\r\narch: llama\r\n\r\nmodel:\r\n  num_attention_heads: 8\r\n"
      "  tie_word_embeddings: False\r\n  rms_norm_eps: 1e-5\r\n  max_position_embeddings: 128\r\n"
      "training:\r\n  lr: 2.5e-4  \r\n  recompute: 'full'\r\n";
  const Recipe recipe = from_yaml(yaml);
  const ModelSpec& spec = recipe.model.spec;
  EXPECT_EQ(recipe.model.family->name(), "llama");
  EXPECT_EQ(spec.layers[0].attention(), (AttentionSpec{.heads = 8, .kv_heads = 8, .head_dim = 96}));
  EXPECT_FALSE(spec.tied_head);
  EXPECT_EQ(spec.norm_eps, 1e-5);
  EXPECT_EQ(recipe.settings.lr, 2.5e-4);
  EXPECT_EQ(recipe.settings.recompute, "full");
  EXPECT_EQ(recipe.settings.seq_len, 128);
  EXPECT_EQ(from_yaml(yaml, "olmo2").model.family->name(), "olmo2");
  EXPECT_EQ(from_yaml("# Old line ends\rpreset: small\r").model.spec.hidden, 768);
}

TEST(Recipe, YamlTakesAFamilysOwnFields) {
  const ModelSpec spec =
      from_yaml(
          "preset: tiny\narch: qwen3_moe\nmodel:\n  num_experts: 5\n  mlp_only_layers: [0]\n"
          "  rope_scaling:\n    rope_type: linear\n    factor: 2\n")
          .model.spec;
  EXPECT_FALSE(spec.layers[0].feed_forward.router);
  EXPECT_EQ(spec.layers[1].feed_forward.router,
            (RouterSpec{.experts = 5, .active = 2, .renormalise = false}));
  EXPECT_EQ(std::get<LinearScaling>(spec.layers[1].attention().rotary.scaling).factor, 2);
}

TEST(Recipe, BadYamlIsRefusedByName) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "run.yaml is empty"},
      {"tiny", "must hold `key: value` lines"},
      {"preset: [tiny", "not valid YAML"},
      {"preset: tiny\n---\npreset: small", "2 YAML documents"},
      {std::string(5000, '['), "not valid YAML"},
      {std::string(2 << 20, '#'), "too large"},
      {"arch: llama", "needs a `preset:` line"},
      {"preset: huge", "run.yaml:1: preset is \"huge\""},
      {"preset: tiny\nversion: 2", "version must be 1"},
      {"preset: tiny\narch: gpt5", "run.yaml:2: arch is \"gpt5\""},
      {"preset: tiny\nsteps: 3", "run.yaml:2: steps is not a known key"},
      {"preset: tiny\ntraining:\n  learning_rate: 1", "run.yaml:3: learning_rate is not a known key"},
      {"preset: tiny\ntraining:\n  lr: 1\n  lr: 2", "run.yaml:4: lr is given twice"},
      {"preset: tiny\ntraining:\n  lr: nan", "run.yaml:3: lr must be a number"},
      {"preset: tiny\ntraining:\n  lr:", "lr must have one plain value"},
      {"preset: tiny\ntraining:\n  steps: 1,000", "steps must be a whole number"},
      {"preset: tiny\ntraining:\n  optimizer: sgd", "\"sgd\" is not supported"},
      {"preset: tiny\nmodel:\n  hidden: 64", "no field \"hidden\""},
      {"preset: tiny\nmodel:\n  hidden_size: 100", "not a multiple of num_attention_heads"},
      {"preset: tiny\nmodel:\n  num_key_value_heads: 3", "cannot be shared evenly"},
      {"preset: tiny\nmodel:\n  hidden_act: gelu", "hidden_act is \"gelu\""},
  };
  for (const auto& refusal : cases) EXPECT_ERROR(from_yaml(refusal.first), refusal.second);
}

TEST(Schedule, WarmsUpThenDecaysToTheFinalRatio) {
  const Settings settings = {.steps = 110, .lr = 1, .warmup_steps = 10};
  const auto rate = [&](int64_t step) { return adam_controls(settings, step, step).learning_rate; };
  EXPECT_FLOAT_EQ(rate(1), 0.1F);
  EXPECT_FLOAT_EQ(rate(10), 1);
  EXPECT_FLOAT_EQ(rate(60), 0.55F);
  EXPECT_FLOAT_EQ(rate(110), 0.1F);
}

TEST(Schedule, WsdHoldsThePeakAndThenFallsInALine) {
  Settings settings = {.steps = 100, .lr = 1, .schedule = "wsd", .warmup_steps = 10, .final_lr_ratio = 0};
  const auto rate = [&](int64_t step) { return adam_controls(settings, step, step).learning_rate; };
  EXPECT_FLOAT_EQ(rate(5), 0.5F);
  EXPECT_FLOAT_EQ(rate(11), 1);
  EXPECT_FLOAT_EQ(rate(80), 1);
  EXPECT_FLOAT_EQ(rate(85), 0.75F);
  EXPECT_FLOAT_EQ(rate(100), 0);
  settings.decay_share = 0;
  EXPECT_FLOAT_EQ(rate(100), 1);
  settings.decay_share = 1;
  EXPECT_FLOAT_EQ(rate(55), 0.5F);
}

TEST(Schedule, FineTuningOnLittleDataTakesSmallSteps) {
  const auto settled = [](int64_t rows) {
    Settings settings = fine_tuning_recipe(read_recipe("tiny", "").model, false).settings;
    settle_schedule(settings, rows, settings.epochs * rows);
    return std::pair(settings.batch_size, settings.steps);
  };
  EXPECT_THAT(settled(2), ::testing::Pair(1, 40));
  EXPECT_THAT(settled(100), ::testing::Pair(4, 100));
  EXPECT_THAT(settled(1000), ::testing::Pair(8, 500));
}

TEST(Schedule, AutomaticStepsFollowTheDataWithinTheBudget) {
  const auto steps_for = [](int64_t rows, int64_t steps = Settings::kAutomatic) {
    Settings settings = {.steps = steps, .batch_size = 2, .seq_len = 50, .step_budget = 1000};
    settle_schedule(settings, rows, settings.epochs * rows);
    return settings.steps;
  };
  EXPECT_EQ(steps_for(10), 100);
  EXPECT_EQ(steps_for(200), 400);
  EXPECT_EQ(steps_for(1'000'000), 1000);
  EXPECT_EQ(steps_for(10, 5000), 5000);
}

}  // namespace
}  // namespace tonic
