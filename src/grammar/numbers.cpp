#include "grammar/numbers.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>
#include <ranges>
#include <string>

#include "grammar/regex.h"

namespace tonic {
namespace {

constexpr int32_t kMaxDigits = 20;  // On each side of the point, unless a bound has more before it.

// The least number of its kind that lies above the bound.
long double next_above(long double bound, bool or_equal, bool whole) {
  if (whole) {
    if (or_equal) return std::ceil(bound);
    return std::max(std::floor(bound) + 1, std::nextafter(bound, HUGE_VALL));
  }
  const auto nearest = static_cast<double>(bound);
  return nearest > bound || (or_equal && nearest == bound) ? nearest : std::nextafter(nearest, HUGE_VAL);
}

// The digits of a finite number without a sign. The fraction has no trailing zeros.
struct Decimal {
  std::string whole;
  std::string fraction;

  explicit Decimal(long double number) {
    char buffer[512];
    const auto written =
        number == std::floor(number)
            ? std::to_chars(buffer, std::end(buffer), std::abs(number), std::chars_format::fixed, 0)
            : std::to_chars(buffer, std::end(buffer), static_cast<double>(number), std::chars_format::fixed);
    char* const point = std::find(buffer, written.ptr, '.');
    whole.assign(buffer, point);
    if (point != written.ptr) fraction.assign(point + 1, written.ptr);
  }
};

// Among well-formed decimals, those above the bound: they have more whole digits, or a larger digit where the
// two first differ.
Rule above(Rules& rules, const Decimal& bound, bool or_equal) {
  const Rule digit = rules.range('0', '9');
  const Rule any_fraction = regex_rule(rules, R"((\.\d+)?)");
  const auto from_digit = [&](char value, Rule if_equal, Rule if_larger) {
    return rules.choice({rules.sequence(rules.range(value, value), if_equal),
                         rules.sequence(rules.range(value + 1, '9'), if_larger)});
  };

  Rule rest = regex_rule(rules, or_equal ? R"(\d*)" : R"(0*[1-9]\d*)");
  for (const char value : std::views::reverse(bound.fraction))
    rest = from_digit(value, rest, rules.repeat(digit));
  rest = rules.sequence(rules.text("."), rest);
  if (or_equal && bound.fraction.empty()) rest = rules.optional(rest);

  int32_t places = 0;
  for (const char value : std::views::reverse(bound.whole)) {
    rest = from_digit(value, rest, rules.sequence(rules.repeat(digit, places, places), any_fraction));
    ++places;
  }
  return rules.choice({rest, rules.sequence(rules.repeat(digit, places + 1), any_fraction)});
}

// The digits after the point.
Rule fractions(Rules& rules, int32_t parts) {
  if (parts == 0) return rules.repeat(rules.range('0', '9'), 1, kMaxDigits);
  std::vector<std::string> texts{"0"};
  for (int32_t part = 1; part < parts; ++part)
    texts.push_back(Decimal(static_cast<double>(part) / parts).fraction);
  return rules.sequence(rules.one_of_texts(std::move(texts)), rules.repeat(rules.text("0"), 0, 2));
}

// Numbers without a sign from `least`, which is not negative, to `most`.
Rule magnitudes(Rules& rules, const Numbers& numbers, long double least, long double most) {
  if (least > most || std::isinf(least)) return Rule::none;
  const Decimal lowest(least);
  const Decimal longest(std::isinf(most) ? least : most);
  const auto whole_digits = std::max(kMaxDigits, static_cast<int32_t>(longest.whole.size()) + 1);

  const Rule digit = rules.range('0', '9');
  Rule rule = rules.choice(
      {rules.text("0"), rules.sequence(rules.range('1', '9'), rules.repeat(digit, 0, whole_digits - 1))});
  if (!numbers.whole) {
    const Rule fraction = rules.sequence(rules.text("."), fractions(rules, numbers.parts));
    rule = rules.sequence(rule, rules.optional(fraction));
  }
  if (least > 0) rule = rules.both(rule, above(rules, lowest, true));
  if (!std::isinf(most)) rule = rules.except(rule, above(rules, longest, false));
  return numbers.divisor > 1 ? rules.both(rule, rules.multiple_of(numbers.divisor)) : rule;
}

}  // namespace

bool Numbers::require_multiple_of(double step) {
  constexpr int32_t kPowerOfTen = 1'000'000'000;  // Has every divisor up to kMaxDivisor that any has.
  const double count = std::round(std::max(step, 1 / step));
  if (count < 1 || count > kMaxDivisor || (step != count && step != 1 / count)) return false;
  const auto factor = static_cast<int32_t>(count);
  if (step < 1) {
    if (kPowerOfTen % factor != 0) return false;
    parts = std::gcd(parts, factor);
  } else {
    if (std::lcm(divisor, factor) > kMaxDivisor) return false;
    divisor = std::lcm(divisor, factor);
    whole = true;
  }
  return true;
}

void Numbers::require_above(long double bound, bool or_equal) {
  least = std::max(least, next_above(bound, or_equal, whole));
}

void Numbers::require_below(long double bound, bool or_equal) {
  most = std::min(most, -next_above(-bound, or_equal, whole));
}

Rule number_rule(Rules& rules, const Numbers& numbers) {
  const Rule negative = numbers.least < 0
                            ? magnitudes(rules, numbers, std::max(-numbers.most, 0.0L), -numbers.least)
                            : Rule::none;
  const Rule rule = rules.choice({magnitudes(rules, numbers, std::max(numbers.least, 0.0L), numbers.most),
                                  rules.sequence(rules.text("-"), negative)});
  if (numbers.whole || numbers.parts != 0 || !std::isinf(numbers.least) || !std::isinf(numbers.most))
    return rule;
  return rules.sequence(rule, regex_rule(rules, R"(([eE][-+]?\d\d?)?)"));
}

Rule distinct_numbers(Rules& rules) {
  return regex_rule(rules, R"(0|-?([1-9]\d*|(?=.{3,16}$)\d+\.\d*[1-9]))");
}

}  // namespace tonic
