#include "train/objective/built_in_rewards.h"

#include <charconv>
#include <cmath>

#include <nlohmann/json.hpp>

#include "chat/markup.h"
#include "core/checksum.h"
#include "grammar/schema.h"
#include "text/pattern.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr std::string_view kSchemaReward = "json=";

class BuiltInReward final : public Reward {
 public:
  using Rule = std::function<double(const Submission&)>;

  BuiltInReward(Rule rule, bool needs_answer) : rule_(std::move(rule)), needs_answer_(needs_answer) {}

  void submit(const Submission& submission) override {
    try {
      values_.push_back(rule_(submission));
    } catch (const Error&) {
      values_.push_back(0);  // The reply has taken a pattern or a schema past its limit of work.
    }
  }

  std::vector<double> collect() override { return std::exchange(values_, {}); }
  bool needs_answer() const override { return needs_answer_; }

 private:
  Rule rule_;
  bool needs_answer_;
  std::vector<double> values_;
};

// It may have commas between its thousands. The dash in "3-4" is no sign.
std::optional<double> last_number(std::string_view text) {
  static const Pattern kNumeral(
      R"((?:(?<![0-9A-Za-z)])-)?)"                                       // Any sign,
      R"((?:(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)(?:\.[0-9]+)?)"  // then "1,200.5"
      R"(|(?<![0-9A-Za-z.])\.[0-9]+))");                                 // or ".5".
  std::string last;
  kNumeral.scan(text, [&](std::string_view part, bool is_match) {
    if (is_match) last = part;
  });
  std::erase(last, ',');
  return parse_finite(last);
}

bool is_exact_answer(const Submission& reply) {
  return without_layout(reply.text) == without_layout(*reply.question.answer);
}

bool ends_with_right_number(const Submission& reply) {
  const std::optional<double> given = last_number(reply.text);
  return given.has_value() && given == last_number(*reply.question.answer);
}

// A value is valid if constrained decoding could have written it, white space apart.
BuiltInReward::Rule schema_reward(const Path& file) {
  constexpr int64_t kMostSteps = 10'000'000;
  const auto rules = std::make_shared<Rules>();
  const Rule schema = schema_rule(*rules, read_json(file));
  return [rules, schema](const Submission& reply) {
    Rules own = Rules::on_top_of(*rules);
    own.allow_steps(kMostSteps);
    return own.matches(schema, parse_json(reply.text, "the reply").dump());
  };
}

BuiltInReward::Rule reward_rule(std::string_view spec, int64_t max_tokens) {
  const std::string_view argument = spec.substr(spec.find('=') + 1);
  if (spec == "exact") return is_exact_answer;
  if (spec == "number") return ends_with_right_number;
  if (spec == "json") return [](const Submission& reply) { return Json::accept(reply.text); };
  if (spec.starts_with(kSchemaReward)) return schema_reward(argument);
  if (spec.starts_with("pattern="))
    return [pattern = Pattern(argument)](const Submission& reply) { return pattern.matches(reply.text); };
  require(
      spec == "length" || spec.starts_with("length="),
      "there is no such reward: choose from exact, number, pattern=REGEX, json[=SCHEMA] and length[=TOKENS]");
  const std::optional<double> wanted = spec == "length" ? 0 : parse_finite(argument);
  require(wanted >= 0, "the length must be a number of tokens");
  return [wanted, max_tokens](const Submission& reply) {
    return -std::abs(std::ssize(reply.ids) - *wanted) / max_tokens;
  };
}

}  // namespace

std::unique_ptr<Reward> built_in_reward(const std::string& spec, int64_t max_tokens) try {
  return std::make_unique<BuiltInReward>(reward_rule(spec, max_tokens), spec == "exact" || spec == "number");
} catch (const Error& error) {
  fail("--reward {}: {}", spec, error.what());
}

std::string public_reward_name(const std::string& spec) {
  require(find_invalid_utf8(spec) == std::string::npos, "--reward is not UTF-8");
  if (!spec.starts_with(kSchemaReward)) return spec;
  return fmt::format("{}{}", kSchemaReward, checksum_of(read_json(spec.substr(kSchemaReward.size())).dump()));
}

std::optional<double> parse_finite(std::string_view text) {
  text = without_layout(text);
  double value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || !std::isfinite(value)) return std::nullopt;
  return value;
}

}  // namespace tonic
