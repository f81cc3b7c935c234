#include "grammar/regex.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <functional>
#include <optional>
#include <ranges>
#include <utility>

#include "core/error.h"
#include "text/utf8.h"

namespace tonic {
namespace {

constexpr int kMaxGroupDepth = 64;

Characters only(char32_t character) { return {{character, character}}; }

Characters digits() { return {{'0', '9'}}; }
Characters word_characters() { return {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}; }
Characters line_breaks() { return {{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}; }
Characters spaces() {
  return {{'\t', '\r'},     {' ', ' '},       {0xA0, 0xA0},     {0x1680, 0x1680}, {0x2000, 0x200A},
          {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
}

// A part of a pattern. One that holds `$` or a lookahead has no rule of its own, since what it matches
// depends on the rest of the text.
struct Piece {
  Rule rule = Rule::none;
  std::function<Rule(Rule rest)> with_rest;
};

class RegexParser {
 public:
  RegexParser(Rules& rules, std::string_view pattern, Spelling spelling)
      : rules_(rules), rest_(pattern), spelling_(spelling) {}

  Rule parse(RegexMatch match) {
    const Rule margin = match == RegexMatch::whole ? Rule::empty : any_text();
    std::vector<Rule> options;
    do {
      const Rule before = take("^") ? Rule::empty : margin;
      at_start_ = before == Rule::empty;
      options.push_back(rules_.sequence(before, followed_by(terms(), margin)));
    } while (take("|"));
    require(rest_.empty(), "the pattern has an unmatched ')'");
    return rules_.choice(options);
  }

 private:
  struct Count {
    int32_t least;
    int32_t most;
  };

  [[noreturn]] static void refuse(std::string_view what) { fail("{} in a pattern is not supported", what); }

  Rule any_text() { return rules_.repeat(spelling_(rules_, all_but({}))); }

  Rule followed_by(const Piece& piece, Rule rest) {
    return piece.with_rest ? piece.with_rest(rest) : rules_.sequence(piece.rule, rest);
  }

  // `join` makes one rule of the pieces, given the rest. It waits for that only if one of them does.
  Piece joined(std::vector<Piece> pieces, auto join) {
    if (std::ranges::none_of(pieces, [](const Piece& piece) { return piece.with_rest != nullptr; }))
      return {join(pieces, Rule::empty)};
    return {.with_rest = std::bind_front(join, std::move(pieces))};
  }

  Piece in_turn(std::vector<Piece> pieces) {
    return joined(std::move(pieces), [this](const std::vector<Piece>& parts, Rule rest) {
      for (const Piece& part : std::views::reverse(parts)) rest = followed_by(part, rest);
      return rest;
    });
  }

  Piece any_of(std::vector<Piece> pieces) {
    return joined(std::move(pieces), [this](const std::vector<Piece>& options, Rule rest) {
      std::vector<Rule> rules(options.size());
      std::ranges::transform(options, rules.begin(),
                             [&](const Piece& option) { return followed_by(option, rest); });
      return rules_.choice(rules);
    });
  }

  bool take(std::string_view prefix) {
    if (!rest_.starts_with(prefix)) return false;
    rest_.remove_prefix(prefix.size());
    return true;
  }

  char32_t take_character() {
    require(!rest_.empty(), "the pattern ends inside a class or an escape");
    return pop_front_char(rest_);
  }

  // Reads from the first `width` bytes at most.
  std::optional<uint32_t> take_number(int base, size_t width = std::string_view::npos) {
    const std::string_view text = rest_.substr(0, width);
    uint32_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
    if (end == text.data()) return std::nullopt;
    require(error == std::errc() && number < kUnbounded, "a number in the pattern is too large");
    rest_.remove_prefix(end - text.data());
    return number;
  }

  Piece terms() {
    rules_.spend(1);
    std::vector<Piece> parts;
    while (!rest_.empty() && rest_.front() != '|' && rest_.front() != ')') {
      require(!take_count(), "the pattern has a quantifier with nothing to repeat");
      rules_.spend(1);
      Piece term = atom();
      const std::optional<Count> count = take_count();
      if (count) take("?");  // Lazy or greedy, the same texts match.
      parts.push_back(count ? repeated(std::move(term), *count) : std::move(term));
    }
    return in_turn(std::move(parts));
  }

  Piece repeated(Piece piece, Count count) {
    if (!piece.with_rest) return {rules_.repeat(piece.rule, count.least, count.most)};
    if (count.least != 0 || count.most != 1) refuse("repeating '^', '$' or a lookahead");
    return any_of({{Rule::empty}, std::move(piece)});
  }

  // A brace that opens no count is an ordinary character.
  std::optional<Count> take_count() {
    if (take("*")) return Count{0, kUnbounded};
    if (take("+")) return Count{1, kUnbounded};
    if (take("?")) return Count{0, 1};
    const std::string_view start = rest_;
    if (!take("{")) return std::nullopt;
    const std::optional<uint32_t> least = take_number(10);
    const std::optional<uint32_t> most = take(",") ? take_number(10) : least;
    if (!(least || most) || !take("}")) {
      rest_ = start;
      return std::nullopt;
    }
    const Count count{static_cast<int32_t>(least.value_or(0)),
                      static_cast<int32_t>(most.value_or(kUnbounded))};
    require(count.least <= count.most, "the pattern has the count {{{},{}}}", count.least, count.most);
    return count;
  }

  Piece atom() {
    if (take("^")) {
      if (!at_start_) refuse("a '^' that text may come before");
      return {.with_rest = std::identity()};  // Which keeps it from being repeated.
    }
    if (take("$"))
      return {.with_rest = [this](Rule rest) { return rules_.is_complete(rest) ? Rule::empty : Rule::none; }};
    if (take("(?=")) return lookahead(/*negated=*/false);
    if (take("(?!")) return lookahead(/*negated=*/true);
    if (take("(")) return group();
    at_start_ = false;
    if (take("[")) return {spelling_(rules_, character_class())};
    return {spelling_(rules_, take(".") ? all_but(line_breaks()) : literal_or_escape())};
  }

  Piece lookahead(bool negated) {
    const bool was_at_start = at_start_;
    const Rule ahead = followed_by(options_in_group(), any_text());
    at_start_ = was_at_start;
    const Rule allowed = negated ? rules_.except(any_text(), ahead) : ahead;
    return {.with_rest = [this, allowed](Rule rest) { return rules_.both(rest, allowed); }};
  }

  Piece group() {
    if (take("?<=") || take("?<!")) refuse("lookbehind");
    if (take("?<") || take("?P<")) {
      require(rest_.find('>') != std::string_view::npos, "the pattern has an unclosed group name");
      rest_.remove_prefix(rest_.find('>') + 1);
    } else if (!take("?:") && take("?")) {
      refuse("a flag such as (?i)");
    }
    return options_in_group();
  }

  Piece options_in_group() {
    require(++depth_ <= kMaxGroupDepth, "the pattern nests more than {} groups", kMaxGroupDepth);
    const bool was_at_start = at_start_;
    std::vector<Piece> options;
    do {
      at_start_ = was_at_start;
      options.push_back(terms());
    } while (take("|"));
    at_start_ = false;
    --depth_;
    require(take(")"), "the pattern has an unmatched '('");
    return any_of(std::move(options));
  }

  Characters character_class() {
    const auto is_single = [](const Characters& set) {
      return set.size() == 1 && set[0].first == set[0].last;
    };
    const bool negated = take("^");
    Characters members;
    while (!take("]")) {
      Characters item = literal_or_escape();
      if (is_single(item) && !rest_.starts_with("-]") && take("-")) {
        const Characters end = literal_or_escape();
        require(is_single(end) && item[0].first <= end[0].first, "the pattern has a class with a bad range");
        item[0].last = end[0].first;
      }
      members.insert(members.end(), item.begin(), item.end());
    }
    return negated ? all_but(std::move(members)) : members;
  }

  Characters literal_or_escape() {
    if (!take("\\")) return only(take_character());
    if (take("d")) return digits();
    if (take("D")) return all_but(digits());
    if (take("w")) return word_characters();
    if (take("W")) return all_but(word_characters());
    if (take("s")) return spaces();
    if (take("S")) return all_but(spaces());
    if (take("x")) return only(hexadecimal(2));
    if (take("u")) return only(code_point());

    const char32_t name = take_character();
    if (const size_t index = std::u32string_view(U"tnvfr").find(name); index != std::u32string_view::npos) {
      return only('\t' + index);
    }
    if (name < 0x80 && std::isalnum(name) != 0) refuse(fmt::format("'\\{}'", static_cast<char>(name)));
    return only(name);
  }

  char32_t hexadecimal(size_t width) {
    const size_t before = rest_.size();
    const std::optional<uint32_t> number = take_number(16, width);
    require(before - rest_.size() == width, "the pattern has an escape without its {} hexadecimal digits",
            width);
    return *number;
  }

  char32_t code_point() {
    if (take("{")) {
      const std::optional<uint32_t> number = take_number(16);
      require(number && *number <= kLastCharacter && take("}"), "the pattern has a bad \\u{{...}}");
      return *number;
    }
    const char32_t unit = hexadecimal(4);
    if (unit >> 10 != 0xD800 >> 10 || !take("\\u")) return unit;
    const char32_t second = hexadecimal(4);
    require(second >> 10 == 0xDC00 >> 10, "the pattern has half of a surrogate pair");
    return 0x10000 + ((unit & 0x3FF) << 10 | (second & 0x3FF));
  }

  Rules& rules_;
  std::string_view rest_;
  Spelling spelling_;
  int depth_ = 0;
  bool at_start_ = false;  // No text can come before this place in the pattern.
};

}  // namespace

Rule regex_rule(Rules& rules, std::string_view pattern, Spelling spelling, RegexMatch match) {
  require(find_invalid_utf8(pattern) == std::string_view::npos, "the pattern is not UTF-8");
  return RegexParser(rules, pattern, spelling).parse(match);
}

}  // namespace tonic
