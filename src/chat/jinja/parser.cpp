#include <algorithm>
#include <charconv>
#include <initializer_list>

#include "chat/jinja/lexer.h"
#include "chat/jinja/limits.h"
#include "chat/jinja/syntax.h"
#include "core/error.h"

namespace tonic::jinja {
namespace {

using Words = std::initializer_list<std::string_view>;

constexpr int kMaxNesting = 100;
constexpr int kMaxHeight = 256;

Expression constant(Value value) { return {.kind = Expression::literal, .value = std::move(value)}; }

void add_operand(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  require(parent.height <= kMaxHeight, "an expression chains more than {} operations", kMaxHeight);
  parent.operands.push_back(std::move(operand));
}

template <class... Operands>
Expression node(Expression::Kind kind, std::string name, Operands... operands) {
  Expression parent{.kind = kind, .name = std::move(name)};
  (add_operand(parent, std::move(operands)), ...);
  return parent;
}

// Recursive descent, with Jinja's precedence.
class Parser {
 public:
  explicit Parser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  Block run() {
    try {
      return block({});
    } catch (const Error& error) {
      fail("line {}: {}", peek().line, error.what());
    }
  }

 private:
  const Token& peek(size_t ahead = 0) const { return tokens_[std::min(next_ + ahead, tokens_.size() - 1)]; }

  bool sees(Words words, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::name || token.kind == Token::symbol) &&
           std::ranges::find(words, token.spelling) != words.end();
  }

  const std::string& take() { return tokens_[next_++].spelling; }

  bool accept(std::string_view word) { return sees({word}) && !take().empty(); }

  [[noreturn]] void expected(std::string_view what) const {
    if (peek().kind == Token::end) fail("expected {} before the end", what);
    fail("expected {}, not '{}'", what, peek().spelling);
  }

  void expect(std::string_view word) {
    if (!accept(word)) expected(fmt::format("'{}'", word));
  }

  const std::string& expect(Token::Kind kind, std::string_view what) {
    if (peek().kind != kind) expected(what);
    return take();
  }

  const std::string& name() { return expect(Token::name, "a name"); }
  void close() { expect(Token::close, "the end of the tag"); }

  // Statements up to a tag that starts with one of `enders`, whose name is then the next token.
  Block block(Words enders) {
    const Nesting nesting(depth_, kMaxNesting);
    Block statements;
    while (peek().kind != Token::end) {
      const Token& token = tokens_[next_++];
      if (token.kind == Token::open_tag && sees(enders)) return statements;
      Statement& statement = statements.emplace_back();
      statement.line = token.line;
      if (token.kind == Token::text) {
        statement.value = constant(from_utf8(token.spelling));
        continue;
      }
      if (token.kind == Token::open_output) {
        statement.value = sequence(&Parser::expression);
      } else {
        tag(statement);
      }
      close();
    }
    if (!std::empty(enders)) expected(fmt::format("'{}'", *enders.begin()));
    return statements;
  }

  // The rest of an opening tag, then a block as above.
  Block body(Words enders) {
    close();
    return block(enders);
  }

  // A body that `break` cannot leave.
  Block closed_body(std::string_view ender) {
    const int loops = std::exchange(loops_, 0);
    Block statements = body({ender});
    loops_ = loops;
    expect(ender);
    return statements;
  }

  void tag(Statement& statement) {
    const std::string& keyword = name();
    if (keyword == "if") {
      branch(statement);
    } else if (keyword == "for") {
      loop(statement);
    } else if (keyword == "set") {
      statement.target = sequence(&Parser::target);
      statement.kind = accept("=") ? Statement::assign : Statement::capture;
      if (statement.kind == Statement::assign) statement.value = sequence(&Parser::expression);
      if (statement.kind == Statement::capture) statement.body = closed_body("endset");
    } else if (keyword == "macro") {
      macro(statement);
    } else if (keyword == "generation") {
      statement.kind = Statement::scope;
      statement.body = closed_body("endgeneration");
    } else if (keyword == "break" || keyword == "continue") {
      require(loops_ > 0, "'{}' is outside a loop", keyword);
      statement.kind = keyword == "break" ? Statement::break_loop : Statement::continue_loop;
    } else {
      fail("the tag '{}' is not supported here", keyword);
    }
  }

  void branch(Statement& statement) {
    const Nesting nesting(depth_, kMaxNesting);
    statement.kind = Statement::branch;
    statement.value = expression();
    statement.body = body({"endif", "elif", "else"});
    if (accept("elif")) {
      statement.otherwise.emplace_back().line = peek().line;
      return branch(statement.otherwise.back());
    }
    if (accept("else")) statement.otherwise = body({"endif"});
    expect("endif");
  }

  void loop(Statement& statement) {
    statement.kind = Statement::loop;
    statement.target = sequence(&Parser::target);
    expect("in");
    statement.value = sequence(&Parser::disjunction);
    statement.condition = accept("if") ? expression() : constant(true);
    ++loops_;
    statement.body = body({"endfor", "else"});
    --loops_;
    if (accept("else")) statement.otherwise = body({"endfor"});
    expect("endfor");
  }

  void macro(Statement& statement) {
    statement.kind = Statement::macro;
    statement.target = node(Expression::variable, name());
    expect("(");
    separated(")", [&] {
      const std::string& parameter = name();
      add_operand(statement.value,
                  node(Expression::keyword, parameter, accept("=") ? expression() : constant({})));
    });
    statement.body = closed_body("endmacro");
  }

  // What `set` and `for` assign to.
  Expression target() {
    const Nesting nesting(depth_, kMaxNesting);
    if (accept("(")) {
      Expression inner = sequence(&Parser::target);
      expect(")");
      return inner;
    }
    Expression variable = node(Expression::variable, name());
    return accept(".") ? node(Expression::attribute, name(), std::move(variable)) : std::move(variable);
  }

  // Items with commas between them and perhaps after the last, then `closer`.
  template <class Item>
  void separated(std::string_view closer, const Item& item) {
    while (!accept(closer)) {
      item();
      if (!accept(",")) return expect(closer);
    }
  }

  // One item, or a tuple if there is a comma.
  Expression sequence(Expression (Parser::*item)()) {
    Expression first = (this->*item)();
    if (!sees({","})) return first;
    Expression tuple = node(Expression::tuple, {}, std::move(first));
    while (accept(",") && !sees({")"}) && peek().kind != Token::close) add_operand(tuple, (this->*item)());
    return tuple;
  }

  Expression expression() {
    const Nesting nesting(depth_, kMaxNesting);
    Expression result = disjunction();
    while (accept("if")) {
      Expression condition = disjunction();
      Expression otherwise = accept("else") ? expression() : constant({});
      result =
          node(Expression::conditional, {}, std::move(result), std::move(condition), std::move(otherwise));
    }
    return result;
  }

  Expression left_to_right(Expression::Kind kind, Words symbols, Expression (Parser::*operand)()) {
    Expression result = (this->*operand)();
    while (sees(symbols)) {
      result = node(kind, take(), std::move(result));
      add_operand(result, (this->*operand)());
    }
    return result;
  }

  Expression disjunction() { return left_to_right(Expression::logical_or, {"or"}, &Parser::conjunction); }
  Expression conjunction() { return left_to_right(Expression::logical_and, {"and"}, &Parser::negation); }

  Expression negation() {
    if (!accept("not")) return comparison();
    const Nesting nesting(depth_, kMaxNesting);
    return node(Expression::logical_not, {}, negation());
  }

  bool sees_comparison() const {
    return sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && sees({"in"}, 1));
  }

  std::string take_comparison() { return accept("not") ? "not " + take() : take(); }

  // `a < b < c` is `a < b and b < c`. Copies of anything but a simple `b` would multiply when nested.
  Expression comparison() {
    Expression result = sum();
    if (!sees_comparison()) return result;
    const std::string symbol = take_comparison();
    result = node(Expression::binary, symbol, std::move(result), sum());
    if (!sees_comparison()) return result;
    require(result.operands[1].height <= 2, "the middle of a chained comparison is too complex");
    const std::string second_symbol = take_comparison();
    Expression second = node(Expression::binary, second_symbol, Expression(result.operands[1]), sum());
    require(!sees_comparison(), "a chain of more than two comparisons is not supported");
    return node(Expression::logical_and, {}, std::move(result), std::move(second));
  }

  Expression sum() { return left_to_right(Expression::binary, {"+", "-"}, &Parser::concatenation); }
  Expression concatenation() { return left_to_right(Expression::binary, {"~"}, &Parser::product); }
  Expression product() { return left_to_right(Expression::binary, {"*", "/", "//", "%"}, &Parser::power); }
  Expression power() { return left_to_right(Expression::binary, {"**"}, &Parser::filtered); }

  Expression filtered() {
    Expression result = signed_term();
    while (sees({"|", "is"})) {
      if (take() == "is") {
        result = test(std::move(result));
      } else {
        result = node(Expression::filter, name(), std::move(result));
        if (accept("(")) arguments(result);
      }
    }
    return result;
  }

  Expression test(Expression subject) {
    const bool negated = accept("not");
    Expression result = node(Expression::test, name(), std::move(subject));
    const Token::Kind next = peek().kind;
    if (accept("(")) {
      arguments(result);
    } else if (next == Token::string || next == Token::number || sees({"[", "{"}) ||
               (next == Token::name && !sees({"else", "or", "and", "if"}))) {
      add_operand(result, term());
    }
    return negated ? node(Expression::logical_not, {}, std::move(result)) : std::move(result);
  }

  Expression signed_term() {
    if (!sees({"-", "+"})) return term();
    const Nesting nesting(depth_, kMaxNesting);
    const int64_t sign = take() == "-" ? -1 : 1;
    return node(Expression::binary, "*", constant(sign), signed_term());
  }

  Expression term() {
    Expression result = atom();
    while (true) {
      if (accept("(")) {
        result = node(Expression::call, {}, std::move(result));
        arguments(result);
      } else if (accept("[")) {
        result = subscript(std::move(result));
      } else if (!accept(".")) {
        return result;
      } else if (peek().kind == Token::number) {
        result = node(Expression::item, {}, std::move(result), number());
      } else {
        result = node(Expression::attribute, name(), std::move(result));
        result.value = from_utf8(result.name);
      }
    }
  }

  // dict() alone takes `**members`, and as a positional argument, so that their keys keep their flags.
  void arguments(Expression& call) {
    const bool is_dict = call.kind == Expression::call && call.operands.front().name == "dict";
    separated(")", [&] {
      if (is_dict && accept("**")) return add_operand(call, expression());
      if (!sees({"="}, 1)) return add_operand(call, expression());
      const std::string& keyword = name();
      expect("=");
      add_operand(call, node(Expression::keyword, keyword, expression()));
    });
  }

  Expression subscript(Expression object) {
    const auto bound = [&] { return sees({":", "]"}) ? constant(None{}) : expression(); };
    Expression result = node(Expression::item, {}, std::move(object), bound());
    if (accept(":")) {
      result.kind = Expression::slice;
      add_operand(result, bound());
      add_operand(result, accept(":") ? bound() : constant(None{}));
    }
    expect("]");
    return result;
  }

  Expression atom() {
    if (peek().kind == Token::number) return number();
    if (peek().kind == Token::string) {
      std::string text;
      while (peek().kind == Token::string) text += take();
      return constant(from_utf8(text));
    }
    if (accept("true") || accept("True")) return constant(true);
    if (accept("false") || accept("False")) return constant(false);
    if (accept("none") || accept("None")) return constant(None{});
    if (accept("(")) {
      Expression inner = sees({")"}) ? node(Expression::tuple, {}) : sequence(&Parser::expression);
      expect(")");
      return inner;
    }
    if (!sees({"[", "{"})) return node(Expression::variable, expect(Token::name, "an expression"));

    const bool is_dict = take() == "{";
    Expression container = node(is_dict ? Expression::dict : Expression::list, {});
    separated(is_dict ? "}" : "]", [&] {
      add_operand(container, expression());
      if (!is_dict) return;
      expect(":");
      add_operand(container, expression());
    });
    return container;
  }

  Expression number() {
    const std::string& digits = take();
    const auto read = [&](auto value) {
      const auto result = std::from_chars(digits.data(), digits.data() + digits.size(), value);
      require(result.ec == std::errc(), "the number {} is out of range", digits);
      return constant(value);
    };
    return digits.find_first_of(".eE") == std::string::npos ? read(int64_t{}) : read(double{});
  }

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
  int loops_ = 0;
};

}  // namespace

Block parse(std::string_view source) {
  constexpr size_t kMaxBytes = 1 << 20;
  require(source.size() <= kMaxBytes, "line 1: the template is longer than {} bytes", kMaxBytes);
  return Parser(lex(source)).run();
}

}  // namespace tonic::jinja
