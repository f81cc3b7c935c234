#include "inspect.h"

#include <algorithm>

#include "core/error.h"
#include "model_source.h"
#include "op_table.h"
#include "output.h"
#include "train/trainer.h"

namespace tonic {
namespace {

void print_field(std::string_view name, const std::string& value) {
  print_line(fmt::format("{:<22}{}", name, value));
}

std::string describe(const LayerSpec& layer) {
  const AttentionSpec& attention = layer.attention;
  return fmt::format("{}-norm; {} heads of {} on {} KV heads{}; rotary base {}; SwiGLU of {}",
                     layer.norm_placement == NormPlacement::pre ? "pre" : "post", attention.heads,
                     attention.head_dim, attention.kv_heads,
                     attention.qk_norm != QkNorm::none ? ", QK norm" : "", attention.rotary.theta,
                     layer.feed_forward.intermediate);
}

void print_spec(const ModelSource& source) {
  const ModelSpec& spec = source.spec();
  const int64_t parameters = ParameterTable(spec).count();
  print_field("model", fmt::format("{} ({})", source.name(), source.config().family->name()));
  print_field("parameters", fmt::format("{} ({})", parameters, format_count(parameters)));
  print_field("vocabulary", fmt::format("{}, {} head", spec.vocabulary, spec.tied_head ? "tied" : "untied"));
  print_field("hidden", fmt::format("{}, RMS norms with epsilon {}", spec.hidden, spec.norm_eps));
  print_field("context", std::to_string(spec.context));
  for (auto first = spec.layers.begin(); first != spec.layers.end();) {
    const auto end =
        std::find_if(first, spec.layers.end(), [&](const auto& layer) { return layer != *first; });
    print_field(fmt::format("layers {} to {}", first - spec.layers.begin(), end - spec.layers.begin() - 1),
                describe(*first));
    first = end;
  }
}

OpTable plan_serving(const Model& model, int64_t sequences, int64_t length, bool decoding) {
  const int64_t rows = sequences * (decoding ? 1 : length);
  Pool pool(model.backend());
  const KvCache cache(pool, model, sequences * ceil_div(length, kPageTokens));
  const Batch batch(pool, rows, sequences, length);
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

}  // namespace

void run_inspect(const InspectOptions& options) {
  const ModelSource source = ModelSource::open_or_preset(options.model, options.arch);
  const ModelSpec& spec = source.spec();
  const int64_t length = options.seq > 0 ? options.seq : std::min<int64_t>(spec.context, 1024);
  require(length <= spec.context, "--seq {} is past the model's context of {}", length, spec.context);
  require_step_size(options.batch, length);
  const ModelFormat format = source.format(options.device.dtype);
  const DType trained = options.pass == "train" ? training_dtype(options.device) : format.activations;

  const std::unique_ptr<Backend> backend = open_device(options.device);
  const Model model(*backend, spec, format);
  const Trainer keeping(*backend, spec, trained, {options.batch, length, options.batch, Recompute::none});
  const Trainer recomputing(*backend, spec, trained, {options.batch, length, options.batch, Recompute::full});
  const OpTable ops = options.pass == "train"
                          ? plan_training(keeping)
                          : plan_serving(model, options.batch, length, options.pass == "decode");

  print_spec(source);
  print_field("weights in memory",
              fmt::format("{} in {}", format_bytes(model.bytes()),
                          name_of(format.fp8_projections ? DType::fp8 : format.activations)));
  print_field("KV cache", format_bytes(KvCache::page_bytes(model) / kPageTokens) + " a token");
  print_field("training memory", fmt::format("{} for {} x {} tokens at a time, or {} with recomputation",
                                             format_bytes(keeping.bytes()), options.batch, length,
                                             format_bytes(recomputing.bytes())));
  print_field("free memory", format_bytes(backend->free_bytes()));
  print_line(fmt::format("\nOne {} step of {} x {} tokens:", options.pass, options.batch, length));
  fmt::print("{}", ops.costs());
}

}  // namespace tonic
