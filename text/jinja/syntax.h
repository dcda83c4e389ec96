#pragma once

#include "text/jinja/value.h"

namespace zerotrain::jinja {

// A statement or an expression. The comment beside each kind lists the node's children.
struct Node {
  enum class Kind : uint8_t {
    kSequence,  // statements
    kPrint,     // what to print
    kIf,        // a condition and a body, any number of times; then perhaps a last body
    kFor,       // the iterable, the filter condition, the body, the "else" body
    kSet,       // the value, or a sequence whose text it is; `name` is the namespace, if any
    kMacro,     // a default for each of `names`, and the body
    kBreak,
    kContinue,

    kLiteral,
    kVariable,
    kList,
    kTuple,
    kDictionary,   // keys and values in turn
    kItem,         // the container and the key
    kSlice,        // the container, start, stop and step
    kOperator,     // one or two operands
    kComparison,   // operands, with one of `names` between each two
    kConditional,  // the value, the condition, the other value
    // The children of the kinds below are arguments, and `names` holds the keywords of the last
    // ones. Except in kCall, the first child is the subject.
    kCall,
    kMethod,
    kFilter,
    kTest,
  };

  Kind kind = Kind::kLiteral;
  int line = 1;
  std::string name;
  std::vector<std::string> names;
  Value literal;
  std::vector<Node> children;
  int height = 1;
};

// Throws InputError, whose message starts with the line number.
Node parse(std::string_view source);

}  // namespace zerotrain::jinja
