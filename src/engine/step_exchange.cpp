#include "engine/step_exchange.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/sizes.h"

namespace tonic {
namespace {

constexpr int64_t kTop = SamplingControls::kMaxTopTokens;
constexpr int64_t kControlWords = kWordsIn<SamplingControls>;
constexpr int64_t kWordBytes = sizeof(int32_t);

// Even, since the controls hold 64-bit seeds.
int64_t input_words(int64_t outputs) { return round_up(outputs * (kControlWords + 1), 2); }

int64_t output_words(int64_t outputs, bool with_top) { return outputs * (with_top ? 2 + 2 * kTop : 2); }

Tensor as_floats(Tensor words) {
  words.dtype = DType::f32;
  return words;
}

}  // namespace

StepExchange::StepExchange(Backend& backend, Pool& pool, const Limits& limits, Batch::Extras extras)
    : backend_(backend),
      header_(output_words(limits.step_outputs, true) + input_words(limits.step_outputs)),
      batch_(pool, limits.step_tokens, limits.sequences, limits.context, limits.groups, header_, extras) {
  for (Mirror& mirror : mirrors_) mirror.memory = backend.allocate_pinned(batch_.words().bytes());
}

int64_t StepExchange::first_control(int64_t outputs) const { return header_ - input_words(outputs); }

SamplingHead StepExchange::head(int64_t outputs) const {
  const Tensor& words = batch_.words();
  return {.rows = words.view(first_control(outputs) + outputs * kControlWords, outputs, 1),
          .controls = words.view(first_control(outputs), outputs, kControlWords),
          .tokens = words.view(0, outputs, 1),
          .logprobs = as_floats(words.view(outputs, outputs, 1)),
          .top_tokens = words.view(2 * outputs, outputs, kTop),
          .top_logprobs = as_floats(words.view((2 + kTop) * outputs, outputs, kTop))};
}

StepExchange::Mirror& StepExchange::next_mirror(bool is_ahead, int64_t outputs) {
  while (!is_ahead && received_ < sent_) receive();
  Mirror& mirror = mirrors_[sent_ % 2];
  mirror.outputs = outputs;
  mirror.alternatives.clear();
  return mirror;
}

void StepExchange::expect_drafts(int64_t count) { next_mirror(false, count).alternatives.resize(count); }

void StepExchange::send(const Step& step, int64_t rows, int64_t outputs) {
  constexpr SamplingControls kPadding{.forced_token = 0};
  Mirror& mirror = next_mirror(step.is_ahead, outputs);

  int32_t* const controls = mirror.words() + first_control(outputs);
  for (int64_t output = 0; output < outputs; ++output) {
    const bool wanted = output < std::ssize(step.controls);
    std::memcpy(controls + output * kControlWords, wanted ? &step.controls[output] : &kPadding,
                sizeof(SamplingControls));
    controls[outputs * kControlWords + output] = wanted ? step.output_rows[output] : 0;
    if (wanted) mirror.alternatives.push_back(step.controls[output].top_tokens);
  }

  std::vector<Batch::Range> ranges = batch_.stage(step.pieces, rows, mirror.words(), step.output_rows);
  ranges.front().begin = first_control(outputs);
  enqueue_ranges(backend_, batch_, mirror.memory, ranges);
}

void enqueue_ranges(Backend& backend, const Batch& batch, const DeviceMemory& mirror,
                    std::span<const Batch::Range> ranges) {
  for (const auto [begin, end] : ranges) {
    backend.enqueue_copy(batch.words().data() + begin * kWordBytes, mirror.get() + begin * kWordBytes,
                         (end - begin) * kWordBytes);
  }
}

void StepExchange::request_tokens() {
  Mirror& mirror = mirrors_[sent_++ % 2];
  const bool with_top = std::ranges::any_of(mirror.alternatives, std::identity{});
  backend_.enqueue_copy(mirror.memory.get(), batch_.words().data(),
                        output_words(mirror.outputs, with_top) * kWordBytes);
  mirror.await = backend_.mark();
}

std::vector<Token> StepExchange::receive() {
  const Mirror& mirror = mirrors_[received_++ % 2];
  mirror.await();

  const int32_t* const words = mirror.words();
  const auto float_at = [&](int64_t word) { return std::bit_cast<float>(words[word]); };
  std::vector<Token> tokens;
  tokens.reserve(mirror.alternatives.size());
  for (int64_t output = 0; output < std::ssize(mirror.alternatives); ++output) {
    Token& token = tokens.emplace_back(Token{words[output], float_at(mirror.outputs + output)});
    const int64_t first = 2 * mirror.outputs + output * kTop;
    for (int64_t word = first; word < first + mirror.alternatives[output]; ++word) {
      token.alternatives.push_back({words[word], float_at(word + kTop * mirror.outputs)});
    }
  }
  return tokens;
}

}  // namespace tonic
