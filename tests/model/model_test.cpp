#include <numeric>

#include "backend/ref/reference.h"
#include "core/random.h"
#include "model/runs.h"
#include "support/devices.h"
#include "support/expect_error.h"
#include "support/tensors.h"

namespace tonic {
namespace {

struct Geometry {
  std::string name;
  ModelSpec spec;
};

LayerSpec pre_norm(int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t intermediate) {
  return {NormPlacement::pre, AttentionSpec{heads, kv_heads, head_dim}, {intermediate}};
}

LayerSpec post_norm(int64_t heads, int64_t kv_heads, int64_t head_dim, int64_t intermediate) {
  return {NormPlacement::post,
          AttentionSpec{heads, kv_heads, head_dim, QkNorm::whole_projection},
          {intermediate}};
}

// No two layers alike, and no size a multiple of anything.
ModelSpec odd_spec() {
  return {.vocabulary = 53,
          .hidden = 21,
          .context = 256,
          .tied_head = true,
          .layers = {pre_norm(3, 1, 6, 19), post_norm(2, 2, 10, 33), pre_norm(1, 1, 2, 7)}};
}

// Layer norms, learned positions, GELU and a bias on everything.
ModelSpec classic_spec() {
  LayerSpec layer = pre_norm(2, 2, 16, 40);
  layer.attention().qkv_bias = layer.attention().out_bias = layer.feed_forward.bias = true;
  layer.feed_forward.activation = Activation::gelu_tanh;
  return {.vocabulary = 57,
          .hidden = 32,
          .context = 256,
          .tied_head = true,
          .layers = {layer, layer},
          .norm_kind = NormKind::layer,
          .learned_positions = true};
}

// Experts in both layers, with a window and sinks in one and a norm on each head in the other.
ModelSpec routed_spec() {
  LayerSpec first = pre_norm(4, 2, 16, 96);
  first.feed_forward.router = {.experts = 8, .active = 2, .renormalise = false};
  LayerSpec second = first;
  first.attention().qk_norm = QkNorm::per_head;
  second.attention().window = 70;
  second.attention().sinks = true;
  second.attention().rotary.scaling = YarnScaling{.factor = 4, .original_context = 64, .amplitude = 1.1};
  second.feed_forward = {
      .intermediate = 32, .glu = {1.702, 7, 1}, .bias = true, .router = {{8, 2, true, true}}};
  return {.vocabulary = 104, .hidden = 64, .context = 256, .layers = {first, second}};
}

// A DeltaNet under a gated attention, and a shared expert. The DeltaNet's epsilon is large, or its norm would
// magnify every rounding wherever a query all but misses the few keys that such small heads recall.
ModelSpec hybrid_spec(DeltaNetSpec delta_net) {
  LayerSpec first = pre_norm(2, 1, 32, 32);
  LayerSpec second = first;
  delta_net.norm_eps = 0.01;
  first.mixer = delta_net;
  second.attention().qk_norm = QkNorm::per_head;
  second.attention().rotary.head_share = 0.5;
  second.attention().output_gate = true;
  second.feed_forward.router = {.experts = 4, .active = 2};
  second.feed_forward.shared = {.intermediate = 24};
  return {.vocabulary = 72,
          .hidden = 32,
          .context = 256,
          .layers = {first, second},
          .norm_kind = NormKind::offset_rms};
}

LayerSpec sandwich_layer(int64_t kv_heads, int64_t window) {
  LayerSpec layer = pre_norm(2, kv_heads, 16, 32);
  layer.norm_placement = NormPlacement::both;
  layer.feed_forward.glu = kGeGlu;
  layer.attention().qk_norm = QkNorm::per_head;
  layer.attention().normalises_values = true;
  layer.attention().window = window;
  return layer;
}

// Two full layers that share a page the size of one sliding layer's, and every scale and cap.
ModelSpec sandwich_spec() {
  LayerSpec full = sandwich_layer(1, 0);
  full.attention().keys_are_values = true;
  full.attention().query_growth = {.rate = 0.2, .period = 30};
  return {.vocabulary = 72,
          .hidden = 32,
          .context = 256,
          .layers = {sandwich_layer(2, 40), full, full},
          .embedding_scale = 5,
          .residual_scale = 0.5,
          .logit_scale = 0.5,
          .logit_cap = 2};
}

// Shared keys and values, layers' own inputs, and experts beside a dense network.
ModelSpec sharing_spec() {
  LayerSpec reader = sandwich_layer(2, 40);
  reader.attention().kv_source = 0;
  reader.feed_forward.router = {.experts = 8, .active = 2};
  reader.feed_forward.shared = {24, SharedExpertSpec::Join::normalised};
  return {.vocabulary = 72,
          .hidden = 32,
          .context = 256,
          .layers = {sandwich_layer(2, 40), reader},
          .embedding_scale = 5,
          .layer_input_width = 16};
}

std::vector<Geometry> geometries() {
  const auto spec = [](bool tied_head, const LayerSpec& layer) {
    return ModelSpec{
        .vocabulary = 208, .hidden = 64, .context = 256, .tied_head = tied_head, .layers = {layer, layer}};
  };
  return {{"pre_norm", spec(true, pre_norm(4, 1, 32, 96))},
          {"post_norm", spec(false, post_norm(1, 1, 64, 96))},
          {"wide_heads", spec(false, pre_norm(2, 1, 128, 32))},
          {"odd", odd_spec()},
          {"classic", classic_spec()},
          {"routed", routed_spec()},
          {"hybrid", hybrid_spec({.key_heads = 2, .value_heads = 4, .key_dim = 16, .value_dim = 32})},
          {"odd_hybrid", hybrid_spec({5, 5, 5, 6, 3, 2, 0, true})},
          {"sandwich", sandwich_spec()},
          {"sharing", sharing_spec()}};
}

void expect_finite_differences_to_agree(const ModelSpec& spec) {
  const auto backend = open_reference_backend();
  Model model(*backend, spec, {.activations = DType::f64, .trainable = true});
  fill_randomly(model);
  const Documents documents = random_documents({9, 5}, model.spec().vocabulary);
  const Scores scores = score(model, documents, {.gradients = true, .chunk_logits = 300});

  for (int index = 0; index < model.parameters().size(); ++index) {
    const Tensor& weight = model.weight(index).values;
    const std::vector<double> original = values_of(*backend, weight);
    const Random direction(index + 100);
    const auto loss_at = [&](double step) {
      std::vector<double> moved = original;
      for (size_t i = 0; i < moved.size(); ++i) moved[i] += step * direction.bell(i);
      set_values(*backend, weight, moved);
      const std::vector<double> logprobs = score(model, documents).logprobs;
      set_values(*backend, weight, original);
      return -std::reduce(logprobs.begin(), logprobs.end());
    };
    double slope = 0;
    for (size_t i = 0; i < original.size(); ++i) slope += scores.gradients[index][i] * direction.bell(i);
    EXPECT_NEAR((loss_at(1e-6) - loss_at(-1e-6)) / 2e-6, slope, 1e-6 * (1 + std::abs(slope)))
        << model.parameters()[index].name();
  }
}

TEST(Backward, AgreesWithFiniteDifferences) {
  for (const ModelSpec& spec : {odd_spec(), classic_spec(), routed_spec(), hybrid_spec({2, 4, 16, 32}),
                                sandwich_spec(), sharing_spec()})
    expect_finite_differences_to_agree(spec);
}

TEST(Recomputation, KeepsOneLayerOfActivationsAtATime) {
  constexpr int kRows = 1024;
  constexpr int kHidden = 64;
  const auto backend = open_reference_backend();
  const auto arena_bytes = [&](int layers, Recompute recompute) {
    const ModelSpec spec{.vocabulary = 100,
                         .hidden = kHidden,
                         .context = 64,
                         .layers = std::vector(layers, pre_norm(4, 4, 16, 256))};
    const Model model(*backend, spec, {.trainable = true});
    Pool pool(*backend);
    const Batch batch(pool, kRows);
    const LossHead head{pool.add(DType::i32, kRows, 1), pool.add(DType::f32, kRows, 1)};
    std::vector<Tensor> gradients;
    for (const Parameter& parameter : model.parameters()) {
      gradients.push_back(pool.add(DType::f32, parameter.rows, parameter.cols));
    }
    const Tensor scale = pool.add(DType::f32, 1, 1);
    return Executable(*backend,
                      gradient_program(model, batch.inputs(kRows), head, scale, gradients, recompute))
        .arena_bytes();
  };

  // A further layer keeps only its inputs: the residual stream and what is about to be added to it.
  const auto layer_bytes = [&](Recompute recompute) {
    return (arena_bytes(16, recompute) - arena_bytes(8, recompute)) / 8;
  };
  EXPECT_LE(layer_bytes(Recompute::full), 2 * kRows * kHidden * size_of(DType::bf16));
  EXPECT_LT(layer_bytes(Recompute::full), layer_bytes(Recompute::none) / 4);
}

TEST(Rotary, KeepsDistantPositionsApart) {
  const auto backend = open_reference_backend();
  ModelSpec spec = odd_spec();
  spec.context = 5000;
  Model model(*backend, spec, {});
  model.allocate();
  for (const int position : {4097, 4098}) {
    const std::vector<double> row = values_of(*backend, model.position_tables(0).rotary.slice(position, 1));
    EXPECT_NEAR(row[0], std::cos(position), 1e-7);
    EXPECT_NEAR(row[4], std::sin(position * std::pow(10000, -1.0 / 3)), 1e-7);
  }
}

TEST(Spec, RefusesImpossibleShapes) {
  ModelSpec spec = odd_spec();
  spec.layers[1] = pre_norm(5, 2, 8, 8);
  EXPECT_ERROR(validate(spec), "5 attention heads cannot be shared evenly among 2");
  spec.layers[1] = pre_norm(4, 2, 7, 8);
  EXPECT_ERROR(validate(spec), "even head dimension, but it is 7");
  spec.layers.clear();
  EXPECT_ERROR(validate(spec), "the number of layers must be from 1");
}

class Decoder : public DeviceTest<Geometry> {
 protected:
  ModelSpec spec_ = std::get<Geometry>(GetParam()).spec;

  Documents documents() const { return random_documents({20, 2, 150, 66}, spec_.vocabulary); }

  std::unique_ptr<Model> model(const ModelFormat& format, Backend* other = nullptr) const {
    auto model = std::make_unique<Model>(other != nullptr ? *other : backend(), spec_, format);
    fill_randomly(*model);
    return model;
  }
};

TEST_P(Decoder, AgreesWithTheReference) {
  // Rounding would send a few tokens to other experts, so in bf16 every token takes them all.
  if (dtype() == DType::bf16) {
    for (LayerSpec& layer : spec_.layers) {
      if (auto& router = layer.feed_forward.router) router->active = router->experts;
    }
  }
  spec_.balancing_weight = 0.5;

  // A value passes through a few dozen roundings between the embedding and a gradient.
  const double tolerance = dtype() == DType::bf16 ? 16 * 0x1p-8 : 1e-4;
  const auto reference = open_reference_backend();
  const Scores wanted = score(*model({.activations = DType::f64, .trainable = true}, reference.get()),
                              documents(), {.gradients = true});
  const auto trained = model({.activations = dtype(), .trainable = true});
  const Scores got = score(*trained, documents(), {.gradients = true, .padding = 5, .chunk_logits = 20000});

  EXPECT_LE(distance(got.logprobs, wanted.logprobs), tolerance / 8 * length_of(wanted.logprobs));
  for (int index = 0; index < trained->parameters().size(); ++index) {
    EXPECT_LE(distance(got.gradients[index], wanted.gradients[index]),
              tolerance * length_of(wanted.gradients[index]))
        << trained->parameters()[index].name();
  }
}

TEST_P(Decoder, RecomputationAndBufferReuseChangeNoBit) {
  spec_.balancing_weight = 0.01;
  const auto trained = model({.activations = dtype(), .trainable = true});
  const Scores plain = score(*trained, documents(), {.gradients = true, .reuse = BufferReuse::off});
  for (const Recompute recompute : {Recompute::none, Recompute::full}) {
    const Scores planned = score(*trained, documents(), {.gradients = true, .recompute = recompute});
    EXPECT_EQ(planned.logprobs, plain.logprobs);
    EXPECT_TRUE(planned.gradients == plain.gradients);
  }
}

TEST_P(Decoder, PackedDocumentsDoNotSeeEachOther) {
  const auto trained = model({.activations = dtype(), .trainable = true});
  const std::vector<double> together = score(*trained, documents()).logprobs;
  const std::vector<double> alone = score(*trained, {documents().back()}).logprobs;
  EXPECT_EQ(std::vector(together.end() - std::ssize(alone), together.end()), alone);
}

TEST_P(Decoder, TheServerComputesExactlyWhatTheTrainerDid) {
  const std::vector<double> trained =
      score(*model({.activations = dtype(), .trainable = true}), documents(), {.gradients = true}).logprobs;
  const auto served = model({.activations = dtype()});
  EXPECT_EQ(serve(*served, documents(), 1, /*as_graphs=*/true), trained);
  EXPECT_EQ(serve(*served, documents(), 9, false), trained);
  EXPECT_EQ(serve(*served, documents(), 200, false), trained);
}

TEST_P(Decoder, AnFp8ModelHasOneArithmeticAndStaysClose) {
  const auto plain = model({.activations = dtype()});
  const std::vector<double> exact = score(*plain, documents()).logprobs;
  const auto in_turn = [](const Parameter& parameter) {
    return parameter.layer % 2 == 0 ? kFp8ByBlock : kFp8WeightOnly;
  };
  for (const Encodings& encodings :
       {encode_projections(plain->spec(), [](const Parameter&) { return kFp8ByRow; }),
        encode_projections(plain->spec(), in_turn)}) {
    const auto quantized = model({.activations = dtype(), .encodings = encodings});
    const std::vector<double> scored = score(*quantized, documents()).logprobs;
    EXPECT_EQ(serve(*quantized, documents(), 1, /*as_graphs=*/true), scored);
    EXPECT_EQ(serve(*quantized, documents(), 40, false), scored);
    EXPECT_LE(distance(scored, exact), 0x1p-4 * length_of(exact));  // Half a unit in FP8's last place.
  }
}

INSTANTIATE_TEST_SUITE_P(, Decoder, on_every_device(testing::ValuesIn(geometries())), DeviceTestName());

class Experts : public DeviceTest<> {};

TEST_P(Experts, InMxfp4HaveOneArithmetic) {
  const auto experts_only = [](const Parameter& parameter) { return parameter.routed ? kMxfp4 : Encoding{}; };
  Model model(backend(), routed_spec(),
              {.activations = dtype(), .encodings = encode_projections(routed_spec(), experts_only)});
  fill_randomly(model);
  const Documents documents = random_documents({90, 30}, model.spec().vocabulary);
  const std::vector<double> scored = score(model, documents).logprobs;
  EXPECT_EQ(serve(model, documents, 1, /*as_graphs=*/true), scored);
  EXPECT_EQ(serve(model, documents, 25, false), scored);
}

INSTANTIATE_TEST_SUITE_P(, Experts, on_every_device(), DeviceTestName());

}  // namespace
}  // namespace tonic
