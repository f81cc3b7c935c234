#include <deque>
#include <span>

#include "chat/jinja/builtins.h"
#include "chat/jinja/limits.h"
#include "chat/jinja/operators.h"
#include "chat/jinja/printing.h"
#include "chat/jinja/syntax.h"

namespace tonic::jinja {
namespace {

constexpr int64_t kMaxSteps = 20'000'000;
constexpr int kMaxDepth = 512;

// Macros and each pass of a loop have variables of their own, and see those around their definition.
struct Scope : std::enable_shared_from_this<Scope> {
  explicit Scope(const Scope* outer) : parent(outer) {}

  Value find(std::string_view name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent) {
      Budget::spend(std::ssize(name) / Budget::kStep + 1);
      if (const auto found = scope->variables.find(name); found != scope->variables.end())
        return found->second;
    }
    return {};
  }

  const Scope* parent;
  Variables variables;
};

Value loop_state(const List& items, int64_t index) {
  static const Value kNames[] = {U"index0",   U"index",     U"first",    U"last",    U"length",
                                 U"revindex", U"revindex0", U"previtem", U"nextitem"};
  const int64_t count = std::ssize(items);
  const Value values[] = {index,
                          index + 1,
                          index == 0,
                          index + 1 == count,
                          count,
                          count - index,
                          count - index - 1,
                          index > 0 ? items[index - 1] : Value(),
                          index + 1 < count ? items[index + 1] : Value()};
  Dict state;
  for (size_t i = 0; i < std::size(kNames); ++i) state.emplace_back(kNames[i], values[i]);
  return state;
}

Value bound_method(const Value& object, std::string_view name) {
  const Method method = find_method(object.type(), name);
  if (method == nullptr) return {};
  return Value([method, object](const Arguments& arguments) { return method(object, arguments); }, object);
}

class Interpreter {
 public:
  Text run(const Block& program, Variables variables) {
    const auto globals = std::make_shared<Scope>(nullptr);
    globals->variables = std::move(variables);
    globals->variables.merge(global_functions());
    globals->variables.emplace("namespace",
                               Value([this](const Arguments& given) { return make_namespace(given); }));

    const Budget budget(kMaxSteps * Budget::kStep);
    Text out;
    try {
      execute(program, *globals, out);
    } catch (const Refusal&) {
      throw;
    } catch (const Error& error) {
      fail("line {}: {}", line_, error.what());
    }
    return out;
  }

 private:
  enum class Flow { next, break_loop, continue_loop };

  Flow execute(const Block& block, Scope& scope, Text& out) {
    const Nesting nesting(depth_, kMaxDepth);
    for (const Statement& statement : block) {
      line_ = statement.line;
      Budget::spend(Budget::kStep);
      if (const Flow flow = execute(statement, scope, out); flow != Flow::next) return flow;
    }
    return Flow::next;
  }

  Flow execute(const Statement& statement, Scope& scope, Text& out) {
    switch (statement.kind) {
      case Statement::output:
        append(out, to_string(evaluate(statement.value, scope)).as_text());
        break;
      case Statement::branch:
        return execute(evaluate(statement.value, scope).truthy() ? statement.body : statement.otherwise,
                       scope, out);
      case Statement::loop:
        return execute_loop(statement, scope, out);
      case Statement::assign:
        assign(statement.target, evaluate(statement.value, scope), scope);
        break;
      case Statement::capture: {
        Text captured;
        execute(statement.body, *std::make_shared<Scope>(&scope), captured);
        assign(statement.target, std::move(captured), scope);
        break;
      }
      case Statement::macro:
        assign(statement.target,
               Value([this, &statement, home = scope.weak_from_this()](const Arguments& given) {
                 return call_macro(statement, home.lock().get(), given);
               }),
               scope);
        break;
      case Statement::scope:
        return execute(statement.body, *std::make_shared<Scope>(&scope), out);
      case Statement::break_loop:
        return Flow::break_loop;
      case Statement::continue_loop:
        return Flow::continue_loop;
    }
    return Flow::next;
  }

  Flow execute_loop(const Statement& loop, Scope& scope, Text& out) {
    List items = evaluate(loop.value, scope).items();
    if (loop.condition.kind != Expression::literal || !loop.condition.value.truthy()) {
      std::erase_if(items, [&](const Value& item) {
        Scope trial(&scope);
        assign(loop.target, item, trial);
        return !evaluate(loop.condition, trial).truthy();
      });
    }
    if (items.empty()) return execute(loop.otherwise, *std::make_shared<Scope>(&scope), out);
    for (int64_t index = 0; index < std::ssize(items); ++index) {
      const auto pass = std::make_shared<Scope>(&scope);
      pass->variables["loop"] = loop_state(items, index);
      assign(loop.target, items[index], *pass);
      if (execute(loop.body, *pass, out) == Flow::break_loop) break;
    }
    return Flow::next;
  }

  void assign(const Expression& target, Value value, Scope& scope) {
    Budget::spend(Budget::kStep + std::ssize(target.name));
    if (target.kind == Expression::variable) {
      scope.variables[target.name] = std::move(value);
    } else if (target.kind == Expression::attribute) {
      evaluate(target.operands[0], scope).as_namespace()[target.name] = std::move(value);
    } else {
      const List parts = value.items();
      require(parts.size() == target.operands.size(), "cannot unpack {} values into {}", parts.size(),
              target.operands.size());
      for (size_t i = 0; i < parts.size(); ++i) assign(target.operands[i], parts[i], scope);
    }
  }

  Value call_macro(const Statement& macro, const Scope* home, const Arguments& given) {
    const std::vector<Expression>& parameters = macro.value.operands;
    require(home != nullptr, "the macro '{}' is called after the block that defined it", macro.target.name);
    require(given.positional.size() <= parameters.size(), "the macro '{}' has too many arguments",
            macro.target.name);
    const auto scope = std::make_shared<Scope>(home);
    for (const auto& [name, value] : given.keywords) scope->variables[name] = value;
    for (size_t i = 0; i < parameters.size(); ++i) {
      const std::string& name = parameters[i].name;
      Budget::spend(Budget::kStep + std::ssize(name));
      if (i < given.positional.size()) scope->variables[name] = given.positional[i];
      if (!scope->variables.contains(name)) scope->variables[name] = evaluate(parameters[i], *scope);
    }
    const int caller = line_;
    Text out;
    execute(macro.body, *scope, out);
    line_ = caller;
    return out;
  }

  Value make_namespace(const Arguments& given) {
    Variables& attributes = namespaces_.emplace_back();
    const Value initial = given.get(0, {}, Dict());
    Budget::spend(2 * Budget::kStep * std::ssize(initial.as_dict()));
    for (const auto& [name, value] : initial.as_dict()) attributes[to_utf8(name.as_text())] = value;
    for (const auto& [name, value] : given.keywords) attributes[name] = value;
    return Value(&attributes);
  }

  // The operands after the first, as a call's arguments.
  Arguments arguments_of(const Expression& call, const Scope& scope) {
    Arguments arguments;
    for (const Expression& operand : std::span(call.operands).subspan(1)) {
      if (operand.kind == Expression::keyword) {
        Budget::spend(std::ssize(operand.name));
        arguments.keywords.emplace_back(operand.name, evaluate(operand, scope));
      } else {
        arguments.positional.push_back(evaluate(operand, scope));
      }
    }
    return arguments;
  }

  // An undefined value may be printed, tested and looped over, but not looked into or called.
  Value evaluate_defined(const Expression& expression, const Scope& scope) {
    Value value = evaluate(expression, scope);
    if (!value.is(Value::undefined)) return value;
    const bool is_named = expression.kind == Expression::variable || expression.kind == Expression::attribute;
    fail("{} is undefined", is_named ? "'" + expression.name + "'" : "an item");
  }

  // As in Jinja, x.name prefers a method and x['name'] an item, and each falls back on the other.
  Value evaluate_member(const Expression& access, const Scope& scope) {
    const Value object = evaluate_defined(access.operands[0], scope);
    if (access.kind == Expression::attribute) {
      Value method = bound_method(object, access.name);
      return method.is(Value::undefined) ? item_of(object, access.value) : method;
    }
    const Value key = evaluate(access.operands[1], scope);
    Value item = item_of(object, key);
    return item.is(Value::undefined) && key.is(Value::string) ? bound_method(object, to_utf8(key.as_text()))
                                                              : item;
  }

  // The forms that evaluate every operand, in order.
  Value evaluate_strict(const Expression& expression, const Scope& scope) {
    List values;
    for (const Expression& operand : expression.operands) values.push_back(evaluate(operand, scope));
    switch (expression.kind) {
      case Expression::binary:
        return apply_operator(expression.name, values[0], values[1]);
      case Expression::slice:
        return slice_of(values[0], values[1], values[2], values[3]);
      case Expression::dict: {
        Dict members;
        for (size_t i = 0; i < values.size(); i += 2) set_member(members, values[i], values[i + 1]);
        return members;
      }
      default:
        return {std::move(values),
                expression.kind == Expression::tuple ? Value::Flavor::tuple : Value::Flavor::list};
    }
  }

  Value evaluate_call(const Expression& call, const Scope& scope) {
    const bool is_function = call.kind == Expression::call;
    const Value subject =
        is_function ? evaluate_defined(call.operands[0], scope) : evaluate(call.operands[0], scope);
    const Arguments arguments = arguments_of(call, scope);
    if (is_function) return subject.as_function()(arguments);
    if (call.kind == Expression::filter) return apply_filter(call.name, subject, arguments);
    return apply_test(call.name, subject, arguments);
  }

  Value evaluate(const Expression& expression, const Scope& scope) {
    const Nesting nesting(depth_, kMaxDepth);
    Budget::spend(Budget::kStep);
    const auto operand = [&](size_t index) { return evaluate(expression.operands[index], scope); };
    switch (expression.kind) {
      case Expression::literal:
        return expression.value;
      case Expression::variable:
        return scope.find(expression.name);
      case Expression::attribute:
      case Expression::item:
        return evaluate_member(expression, scope);
      case Expression::call:
      case Expression::filter:
      case Expression::test:
        return evaluate_call(expression, scope);
      case Expression::keyword:
        return operand(0);
      case Expression::logical_not:
        return !operand(0).truthy();
      case Expression::logical_and:
      case Expression::logical_or: {
        Value first = operand(0);
        return first.truthy() == (expression.kind == Expression::logical_or) ? first : operand(1);
      }
      case Expression::conditional:
        return operand(operand(1).truthy() ? 0 : 2);
      default:
        return evaluate_strict(expression, scope);
    }
  }

  std::deque<Variables> namespaces_;
  int depth_ = 0;
  int line_ = 1;
};

}  // namespace

Text render(const Block& program, Variables variables) {
  return Interpreter().run(program, std::move(variables));
}

}  // namespace tonic::jinja
