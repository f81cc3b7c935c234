#include "grammar/json_syntax.h"

#include <algorithm>
#include <ranges>

#include "grammar/numbers.h"
#include "grammar/regex.h"

namespace tonic {

JsonSyntax::JsonSyntax(Rules& rules)
    : rules_(rules),
      character_(regex_rule(
          rules, R"([^"\\\x00-\x1F]|\\(["\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"
                 R"(|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))")),
      space_(regex_rule(rules, R"(( |\n[ \t]{0,40})?)")),
      comma_(rules.sequence(rules.text(","), space_)),
      colon_(regex_rule(rules, ": ?")) {}

Rule JsonSyntax::characters(Counts counts) { return rules_.repeat(character_, counts.least, counts.most); }

Rule JsonSyntax::matching(std::string_view pattern) {
  return regex_rule(rules_, pattern, in_json_string, RegexMatch::anywhere);
}

Rule JsonSyntax::quoted(Rule inside) {
  return rules_.sequence({rules_.text("\""), inside, rules_.text("\"")});
}

Rule JsonSyntax::enclosed(std::string_view open, Rule contents, bool may_be_empty, std::string_view close) {
  const Rule filled = rules_.sequence({space_, contents, space_});
  return rules_.sequence(
      {rules_.text(open), may_be_empty ? rules_.optional(filled) : filled, rules_.text(close)});
}

Rule JsonSyntax::array(std::vector<Rule> first, Rule others, Counts counts) {
  const auto [least, most] = counts;
  if (least > most) return Rule::none;
  if (first.empty()) first.push_back(others);
  const auto listed = static_cast<int32_t>(std::min<size_t>(first.size(), most));

  Rule rest = rules_.repeat(rules_.sequence(comma_, others), std::max(least - listed, 0),
                            most == kUnbounded ? most : most - listed);
  for (int32_t index = listed - 1; index > 0; --index) {
    rest = rules_.sequence({comma_, first[index], rest});
    if (index >= least) rest = rules_.optional(rest);
  }
  return enclosed("[", most > 0 ? rules_.sequence(first.front(), rest) : Rule::none, least == 0, "]");
}

// Texts that differ must be values that differ, so each value keeps one spelling.
Rule JsonSyntax::set(Rule scalars, Counts counts) {
  const Rule spellings =
      rules_.choice({rules_.one_of_texts({"null", "true", "false"}), distinct_numbers(rules_), any_string()});
  const Rule items = rules_.distinct(rules_.both(scalars, spellings), comma_, counts.least, counts.most);
  return enclosed("[", items, counts.least == 0, "]");
}

Rule JsonSyntax::member(Rule name, Rule value) { return rules_.sequence({name, colon_, value}); }

Rule JsonSyntax::object(const std::vector<Listed>& members, Rule other, int32_t most_others,
                        bool may_be_empty) {
  // From the last member back: `run` is the ways to write one or more of those seen.
  const int32_t most_after = most_others - (most_others != kUnbounded);
  Rule run = rules_.sequence(other, rules_.repeat(rules_.sequence(comma_, other), 0, most_after));
  bool may_stop = true;
  for (const Listed& listed : std::views::reverse(members)) {
    const Rule more = rules_.sequence(comma_, run);
    const Rule with_it = rules_.sequence(listed.member, may_stop ? rules_.optional(more) : more);
    run = listed.required ? with_it : rules_.choice({with_it, run});
    may_stop &= !listed.required;
  }
  return enclosed("{", run, may_stop && may_be_empty, "}");
}

}  // namespace tonic
