#include <algorithm>

#include "bench/op_table.h"
#include "commands.h"
#include "core/console.h"
#include "core/error.h"
#include "inspect_ranks.h"
#include "model/serving.h"
#include "train/run/recipe.h"
#include "train/step/fitting.h"

namespace tonic {
namespace {

void print_field(std::string_view name, const std::string& value) {
  print_line(fmt::format("{:<22}{}", name, value));
}

std::string describe(const RotarySpec& rotary) {
  constexpr const char* kScalings[] = {"", " with linear scaling", " with llama3 scaling", " with YaRN"};
  return fmt::format("rotary base {}{}", rotary.theta, kScalings[rotary.scaling.index()]);
}

std::string describe(const AttentionSpec& attention, bool rotates) {
  std::string text =
      fmt::format("{} heads of {} on {} KV heads", attention.heads, attention.head_dim, attention.kv_heads);
  if (rotates) text += ", " + describe(attention.rotary);
  if (attention.window > 0) text += fmt::format(", window {}", attention.window);
  if (attention.qk_norm != QkNorm::none) text += ", QK norm";
  if (attention.clip != kUnlimited) text += fmt::format(", clip {}", attention.clip);
  if (attention.sinks) text += ", sinks";
  if (attention.qkv_bias) text += ", biases";
  return text;
}

std::string describe(const FeedForwardSpec& feed_forward) {
  const auto& router = feed_forward.router;
  return fmt::format("{}{} of {}{}",
                     router ? fmt::format("{} of {} experts, each ", router->active, router->experts) : "",
                     feed_forward.activation == Activation::swiglu ? "SwiGLU" : "GELU",
                     feed_forward.intermediate, feed_forward.bias ? ", biases" : "");
}

// One line for each kind of layer.
void print_layers(const ModelSpec& spec) {
  for (auto layer = spec.layers.begin(); layer != spec.layers.end(); ++layer) {
    if (std::find(spec.layers.begin(), layer, *layer) != layer) continue;
    print_field(
        fmt::format("layers x {}", std::ranges::count(spec.layers, *layer)),
        fmt::format("{}-norm; {}; {}", layer->norm_placement == NormPlacement::pre ? "pre" : "post",
                    describe(layer->attention, !spec.learned_positions), describe(layer->feed_forward)));
  }
}

void print_spec(const ModelSource& source) {
  const ModelSpec& spec = source.spec();
  const ParameterTable table(spec);
  int64_t active = 0;
  for (const Parameter& parameter : table) active += parameter.active_count();
  print_field("model", fmt::format("{} ({})", source.name(), source.config().family->name()));
  print_field("parameters", fmt::format("{} ({})", table.count(), format_count(table.count())));
  if (active < table.count()) print_field("active for a token", format_count(active));
  print_field("vocabulary", fmt::format("{}, {} head", spec.vocabulary, spec.tied_head ? "tied" : "untied"));
  print_field("hidden", fmt::format("{}, {} norms with epsilon {}", spec.hidden,
                                    spec.norm_kind == NormKind::rms ? "RMS" : "layer", spec.norm_eps));
  print_field("context",
              fmt::format("{}{}", spec.context, spec.learned_positions ? ", learned positions" : ""));
  print_layers(spec);
}

OpTable plan_serving(const Model& model, int64_t sequences, int64_t length, bool decoding) {
  const int64_t rows = sequences * (decoding ? 1 : length);
  Pool pool(model.backend());
  const CacheLayout layout(model);
  const KvCache cache(pool, layout, sequences * layout.groups.most_pages(length, rows));
  const Batch batch(pool, rows, sequences, length, layout.groups.count());
  const SamplingHead head = SamplingHead::in(pool, model, sequences);
  OpTable table;
  table.count(Executable(model.backend(), serving_program(model, batch.inputs(rows, sequences), cache, head)),
              length);
  return table;
}

OpTable plan_training(const Trainer& trainer) {
  OpTable table;
  table.count(trainer.gradient_pass(), trainer.plan().seq_len);
  table.count(trainer.update(), trainer.plan().seq_len);
  return table;
}

// What `tonic train` would do. Beside a serving pass, --dtype fp8 is about the weights alone.
Method method_of_train(const InspectOptions& options, const ModelSource& source, const DeviceInfo& device) {
  const bool is_pretraining = source.checkpoint() == nullptr;
  const std::string_view asked = options.device.dtype.starts_with("fp8") && options.pass != "train"
                                     ? "auto"
                                     : options.device.dtype.c_str();
  return method_for(training_dtype(asked, device, source.spec(), is_pretraining),
                    is_pretraining ? read_recipe(options.model, options.arch).settings : Settings());
}

}  // namespace

void run_inspect(const InspectOptions& options) {
  const ModelSource source = ModelSource::open_or_preset(options.model, options.arch);
  const ModelSpec& spec = source.spec();
  const int64_t length = options.seq > 0 ? options.seq : std::min<int64_t>(spec.context, 1024);
  require(length <= spec.context, "--seq {} is past the model's context of {}", length, spec.context);
  require_step_size(options.batch, length);
  const ModelFormat format = source.format(options.device.dtype);

  const std::unique_ptr<Backend> backend = open_device(options.device);
  const Method method = method_of_train(options, source, backend->info());
  const Model model(*backend, spec, format);
  const Trainer keeping(*backend, spec, method, {options.batch, length, options.batch, Recompute::none});
  const Trainer recomputing(*backend, spec, method, {options.batch, length, options.batch, Recompute::full});
  const OpTable ops = options.pass == "train"
                          ? plan_training(keeping)
                          : plan_serving(model, options.batch, length, options.pass == "decode");

  print_spec(source);
  print_field("weights in memory",
              fmt::format("{} in {}", format_bytes(model.bytes()), describe(model.format())));
  print_field("KV cache", format_bytes(CacheLayout(model).token_bytes()) + " a token");
  print_field("training", fmt::format("in {} by {}, with state in {}", name_of(method.dtype),
                                      method.muon_momentum ? "Muon" : "AdamW", name_of(method.state)));
  print_field("training memory", fmt::format("{} for {} x {} tokens at a time, or {} with recomputation",
                                             format_bytes(keeping.bytes()), options.batch, length,
                                             format_bytes(recomputing.bytes())));
  print_field("free memory", format_bytes(backend->free_bytes()));
  if (options.devices > 1) fmt::print("\n{}", describe_ranks(options.devices, model, method, keeping.plan()));
  print_line(fmt::format("\nOne {} step of {} x {} tokens:", options.pass, options.batch, length));
  fmt::print("{}", ops.costs());
}

}  // namespace tonic
