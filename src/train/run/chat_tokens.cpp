#include "train/run/chat_tokens.h"

#include <numeric>
#include <set>

#include <nlohmann/json.hpp>

#include "chat/chat_template.h"
#include "chat/traits.h"
#include "core/error.h"

namespace tonic {
namespace {

// A question and its answer, as the template writes them. Empty if there is no template, or it wants more.
std::string probe_chat(const Tokenizer& tokenizer) {
  const std::optional<ChatTemplate> chat = ChatTemplate::of(tokenizer);
  if (!chat) return {};
  const Json messages = {{{"role", "user"}, {"content", "Is it?"}},
                         {{"role", "assistant"}, {"content", "Quite so"}}};
  try {
    return chat->apply(messages, {.add_generation_prompt = false}).text;
  } catch (const Error&) {
    return {};
  }
}

// Marks such as <think> and <tool_call> are often tokens that are not special.
bool is_mark(const Tokenizer& tokenizer, int32_t id) {
  const std::string_view text = tokenizer.token_bytes(id);
  return tokenizer.is_special(id) || (text.size() > 2 && text.starts_with('<') && text.ends_with('>'));
}

// A template spells most of its marks, and may put others together, such as those of the roles.
std::vector<int32_t> chat_marks(const Tokenizer& tokenizer) {
  std::string text = probe_chat(tokenizer);
  for (const auto& [name, contents] : tokenizer.files()) {
    if (name.ends_with(".jinja")) text += contents;
    if (name == "tokenizer_config.json")
      text += parse_json(contents, name).value("chat_template", Json()).dump();
  }
  std::set<int32_t> marks;
  if (const auto eos = tokenizer.eos_id()) marks.insert(*eos);
  for (const int32_t id : tokenizer.encode(text, {.add_special = false})) {
    if (is_mark(tokenizer, id)) marks.insert(id);
  }
  return {marks.begin(), marks.end()};
}

// Tokens that training never saw start alike and are pushed alike. In SmolLM2-135M the marks of a turn lie
// 0.02 of their norm from another token, in its instruction-tuned form 0.12, and words over 0.5.
struct MarkRow {
  static constexpr float kNear = 0.05F;

  int32_t id;
  std::vector<float> values;
  float squares = 0;

  bool vanishes_beside(double usual_squares) const { return squares <= kNear * kNear * usual_squares; }

  bool is_near(const float* other) const {
    float distance = 0;
    for (size_t col = 0; col < values.size(); ++col) {
      distance += (values[col] - other[col]) * (values[col] - other[col]);
      if (distance > kNear * kNear * squares) return false;
    }
    return true;
  }
};

// Adds the marks whose row is next to zero, to another token's, or to the mean, which is where resizing a
// table puts new ones.
void find_untrained(const RowReader& read_rows, int parameter, const ModelSpec& spec,
                    const std::vector<int32_t>& marks, std::set<int32_t>& untrained) {
  std::vector<MarkRow> rows;
  for (const int32_t id : marks) {
    if (id >= spec.vocabulary) continue;
    MarkRow& row = rows.emplace_back(MarkRow{id, std::vector<float>(spec.hidden)});
    read_rows(parameter, id, 1, row.values.data());
    for (const float value : row.values) row.squares += value * value;
  }
  std::vector<float> mean(spec.hidden);
  std::vector<float> mean_squares(spec.hidden);
  const float share = 1 / static_cast<float>(spec.vocabulary);
  for_each_row_block(spec.vocabulary, spec.hidden, [&](int64_t first, int64_t count, float* values) {
    read_rows(parameter, first, count, values);
    for (int64_t id = first; id < first + count; ++id, values += spec.hidden) {
      for (int64_t col = 0; col < spec.hidden; ++col) {
        mean[col] += share * values[col];
        mean_squares[col] += share * values[col] * values[col];
      }
      for (const MarkRow& row : rows) {
        if (row.id != id && row.is_near(values)) untrained.insert(row.id);
      }
    }
  });
  const double usual_squares = std::accumulate(mean_squares.begin(), mean_squares.end(), 0.0);
  for (const MarkRow& row : rows) {
    if (row.vanishes_beside(usual_squares) || row.is_near(mean.data())) untrained.insert(row.id);
  }
}

}  // namespace

std::optional<int32_t> end_of_turn(const Tokenizer& tokenizer) {
  const std::optional<ChatTemplate> chat = ChatTemplate::of(tokenizer);
  return chat ? probe(*chat).end_of_turn : std::nullopt;
}

std::vector<int32_t> untrained_chat_tokens(const Checkpoint& model, const Tokenizer& tokenizer) {
  const ModelSpec& spec = model.config().spec;
  const ParameterTable table(spec);
  const std::vector<int32_t> marks = chat_marks(tokenizer);
  std::set<int32_t> untrained;
  for (const int parameter : std::set{table.index_of(Role::embedding), table.index_of(Role::head)})
    find_untrained(model.rows(), parameter, spec, marks, untrained);
  return {untrained.begin(), untrained.end()};
}

}  // namespace tonic
