#include "grammar/json_syntax.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <string>

#include <fmt/core.h>

#include "grammar/regex.h"

namespace tonic {
namespace {

// Each is a part of what its standard allows, and covers the forms in common use.
std::map<std::string_view, std::string> format_patterns() {
  const std::string leap_year = R"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)";
  const std::string date =
      R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)"
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|()" +
      leap_year + ")-02-29)";
  const std::string hour_and_minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = hour_and_minute + R"(:[0-5]\d(\.\d{1,9})?(Z|[-+])" + hour_and_minute + ")";
  const std::string clock_period = R"(T(\d{1,9}H(\d{1,9}M(\d{1,9}S)?)?|\d{1,9}M(\d{1,9}S)?|\d{1,9}S))";
  const std::string calendar_period = R"((\d{1,9}Y(\d{1,9}M(\d{1,9}D)?)?|\d{1,9}M(\d{1,9}D)?|\d{1,9}D))";
  const std::string label = "[a-zA-Z0-9](-?[a-zA-Z0-9]){0,23}";
  const std::string host = label + R"((\.)" + label + "){0,4}";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string uri_character = R"(([-\w.~!$&'()*+,;=:@/?]|%)" + hex + "{2})";

  const std::string group = hex + "{1,4}";
  const auto groups = [&](int least, int most) {
    return most == 0 ? "" : fmt::format("{0}(:{0}){{{1},{2}}}", group, least - 1, most - 1);
  };
  std::string ipv6 = groups(8, 8);
  for (int before = 0; before < 8; ++before) {
    ipv6 += "|" + groups(before, before) + "::(" + groups(1, 7 - before) + ")?";
  }

  return {
      {"date", date},
      {"time", time},
      {"date-time", date + "T" + time},
      {"duration", R"(P(\d{1,9}W|)" + clock_period + "|" + calendar_period + "(" + clock_period + ")?)"},
      {"hostname", host},
      {"email", R"([-\w+](\.?[-\w+]){0,31}@()" + label + R"(\.){1,4}[a-zA-Z]{2,24})"},
      {"ipv4", octet + R"((\.)" + octet + "){3}"},
      {"ipv6", ipv6},
      {"uuid", hex + "{8}(-" + hex + "{4}){3}-" + hex + "{12}"},
      {"uri", "[a-z][-a-z0-9+.]{0,15}://" + host + R"((:[1-9]\d{0,3})?([/?])" + uri_character + "*)?(#" +
                  uri_character + "*)?"},
  };
}

}  // namespace

JsonSyntax::JsonSyntax(Rules& rules)
    : rules_(rules),
      character_(regex_rule(
          rules, R"([^"\\\x00-\x1F]|\\(["\\/bfnrt]|u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"
                 R"(|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))")),
      space_(regex_rule(rules, R"(( |\n[ \t]{0,40})?)")),
      comma_(rules.sequence(rules.text(","), space_)),
      colon_(regex_rule(rules, ": ?")) {}

Rule JsonSyntax::characters(int32_t least, int32_t most) { return rules_.repeat(character_, least, most); }

Rule JsonSyntax::matching(std::string_view pattern) {
  return regex_rule(rules_, pattern, in_json_string, RegexMatch::anywhere);
}

std::optional<Rule> JsonSyntax::in_format(std::string_view name) {
  static const auto patterns = format_patterns();
  const auto found = patterns.find(name);
  return found == patterns.end() ? std::nullopt : std::optional(regex_rule(rules_, found->second));
}

Rule JsonSyntax::quoted(Rule inside) {
  return rules_.sequence({rules_.text("\""), inside, rules_.text("\"")});
}

Rule JsonSyntax::enclosed(std::string_view open, Rule contents, bool may_be_empty, std::string_view close) {
  const Rule filled = rules_.sequence({space_, contents, space_});
  return rules_.sequence(
      {rules_.text(open), may_be_empty ? rules_.optional(filled) : filled, rules_.text(close)});
}

Rule JsonSyntax::array(std::vector<Rule> first, Rule others, int32_t least, int32_t most) {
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

Rule JsonSyntax::object(const std::vector<Member>& members, const Member& others) {
  const auto written = [&](const Member& member) {
    return rules_.sequence({member.name, colon_, member.value});
  };

  // From the last member back: `run` is the ways to write one or more of those seen.
  Rule run = rules_.sequence(written(others), rules_.repeat(rules_.sequence(comma_, written(others))));
  bool may_stop = true;
  for (const Member& member : std::views::reverse(members)) {
    const Rule more = rules_.sequence(comma_, run);
    const Rule with_it = rules_.sequence(written(member), may_stop ? rules_.optional(more) : more);
    run = member.required ? with_it : rules_.choice({with_it, run});
    may_stop &= !member.required;
  }
  return enclosed("{", run, may_stop, "}");
}

}  // namespace tonic
