#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chat/jinja/value.h"

namespace tonic::jinja {

struct Expression {
  enum Kind {
    literal,      // value
    variable,     // name
    list,         // [operands...]
    tuple,        // (operands...)
    dict,         // {operands[0]: operands[1], ...}
    attribute,    // operands[0].name, with the name in `value` too
    item,         // operands[0][operands[1]]
    slice,        // operands[0][operands[1]:operands[2]:operands[3]]
    call,         // operands[0](other operands...)
    filter,       // operands[0] | name(other operands...)
    test,         // operands[0] is name(other operands...)
    keyword,      // name=operands[0], among arguments
    binary,       // operands[0] name operands[1]
    logical_not,  // not operands[0]
    logical_and,
    logical_or,
    conditional,  // operands[0] if operands[1] else operands[2]
  };

  Kind kind = literal;
  std::string name;
  Value value;
  std::vector<Expression> operands;
  int height = 1;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
  enum Kind {
    output,   // {{ value }}, or text
    branch,   // if value: body, else: otherwise
    loop,     // for target in value if condition: body, else: otherwise
    assign,   // set target = value
    capture,  // set target: body
    macro,    // macro target(parameters...): body, with the parameters as keyword expressions in `value`
    scope,    // generation: body
    break_loop,
    continue_loop,
  };

  Kind kind = output;
  int line = 0;
  Expression target;
  Expression value;
  Expression condition;
  Block body;
  Block otherwise;
};

// Errors start with "line N".
Block parse(std::string_view source);

// Runs a template within fixed limits on steps, depth and length. Throws a Refusal if the template raises an
// exception, and otherwise an Error that starts with "line N".
Text render(const Block& program, Variables variables);

}  // namespace tonic::jinja
