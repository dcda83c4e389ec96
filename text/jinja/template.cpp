#include "text/jinja/template.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <unordered_map>
#include <utility>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/syntax.h"

namespace zerotrain::jinja {
namespace {

using Kind = Node::Kind;

constexpr size_t kLongestSource = size_t{1} << 20;
constexpr int64_t kMostSteps = 2'000'000;
constexpr int64_t kBytesInAStep = 256;
constexpr int kDeepestRecursion = 1000;

enum class Flow : uint8_t { kOn, kBreak, kContinue };

struct Scope {
  const Scope* outer = nullptr;
  Entries variables;

  Value find(const std::string& name) const {
    for (const auto& [key, value] : variables) {
      if (key == name) return value;
    }
    return outer != nullptr ? outer->find(name) : Undefined{name};
  }
};

Value loop_variable(const List& items, int64_t index) {
  const int64_t size = std::ssize(items);
  return Entries{{"index", index + 1},
                 {"index0", index},
                 {"revindex", size - index},
                 {"revindex0", size - index - 1},
                 {"first", index == 0},
                 {"last", index == size - 1},
                 {"length", size},
                 {"previtem", index > 0 ? items[index - 1] : Undefined{"previtem"}},
                 {"nextitem", index + 1 < size ? items[index + 1] : Undefined{"nextitem"}}};
}

void bind_names(Scope& scope, const std::vector<std::string>& names, const Value& value) {
  const List parts = names.size() == 1 ? List{value} : value.items();
  if (parts.size() != names.size())
    throw InputError("{} cannot take {}", counted(std::ssize(names), "name"),
                     counted(std::ssize(parts), "value"));
  for (size_t i = 0; i < names.size(); ++i) put(scope.variables, names[i], parts[i]);
}

class Interpreter {
 public:
  Interpreter(const Entries& variables, const List& watched, std::time_t now)
      : globals_{nullptr, variables}, now_(now) {
    for (size_t i = 0; i < watched.size(); ++i) watched_[watched[i].entries()] = i;
    result_.spans.resize(watched.size());
  }

  Rendering run(const Node& root) {
    try {
      execute(root, globals_, result_.text);
    } catch (const InputError& error) {
      throw InputError("line {}: {}", line_, error.what());
    }
    return std::move(result_);
  }

 private:
  // An error ends the whole run, so the depth need not be right after one.
  void enter(const Node& node) {
    line_ = node.line;
    spend(0);
    if (++depth_ > kDeepestRecursion) throw InputError("macros call each other too deeply");
  }

  // Work on a large value counts as many steps.
  void spend(int64_t bytes) {
    steps_ += 1 + bytes / kBytesInAStep;
    if (steps_ > kMostSteps)
      throw InputError("the template has taken more than {} steps", kMostSteps);
  }

  Flow execute(const Node& node, Scope& scope, std::string& text) {
    enter(node);
    const Flow flow = execute_entered(node, scope, text);
    --depth_;
    return flow;
  }

  Flow execute_entered(const Node& node, Scope& scope, std::string& text) {
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case Kind::kSequence:
        for (const Node& child : children) {
          if (const Flow flow = execute(child, scope, text); flow != Flow::kOn) return flow;
        }
        break;
      case Kind::kPrint:
        check_size((text += to_text(operand(children[0], scope))).size());
        break;
      case Kind::kIf: {
        size_t i = 0;
        while (i + 1 < children.size() && !evaluate(children[i], scope).truthy()) i += 2;
        return i < children.size()
                   ? execute(children[std::min(i + 1, children.size() - 1)], scope, text)
                   : Flow::kOn;
      }
      case Kind::kFor:
        return loop(node, scope, text);
      case Kind::kSet:
        assign(node, scope);
        break;
      case Kind::kMacro:
        put(scope.variables, node.name, Value::macro(node));
        break;
      default:
        return node.kind == Kind::kBreak ? Flow::kBreak : Flow::kContinue;
    }
    return Flow::kOn;
  }

  // Variables that an iteration sets are gone after that iteration.
  Flow loop(const Node& node, Scope& scope, std::string& text) {
    List items = evaluate(node.children[0], scope).items();
    std::erase_if(items, [&](const Value& item) {
      Scope iteration{&scope};
      bind_names(iteration, node.names, item);
      return !evaluate(node.children[1], iteration).truthy();
    });
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      Scope iteration{&scope, {{"loop", loop_variable(items, i)}}};
      bind_names(iteration, node.names, items[i]);
      const Flow flow = &text == &result_.text && !in_loop_
                            ? execute_outermost(node.children[2], iteration, items[i])
                            : execute(node.children[2], iteration, text);
      if (flow == Flow::kBreak) break;
    }
    Scope otherwise{&scope};
    return items.empty() ? execute(node.children[3], otherwise, text) : Flow::kOn;
  }

  // Records the span that an iteration writes for a watched dictionary: the iteration's item or, if
  // that is only an index, the first watched dictionary that the body looks up.
  Flow execute_outermost(const Node& body, Scope& iteration, const Value& item) {
    const int64_t begin = std::ssize(result_.text);
    in_loop_ = true;
    subject_.reset();
    notice(item);
    const Flow flow = execute(body, iteration, result_.text);
    in_loop_ = false;
    if (const Range span{begin, std::ssize(result_.text)}; subject_ && !span.empty())
      result_.spans[*subject_] = span;
    return flow;
  }

  void notice(const Value& value) {
    if (subject_ || value.entries() == nullptr) return;
    if (const auto found = watched_.find(value.entries()); found != watched_.end())
      subject_ = found->second;
  }

  Value text_of(const Node& body, Scope scope) {
    std::string text;
    execute(body, scope, text);
    return text;
  }

  void assign(const Node& node, Scope& scope) {
    const Node& source = node.children[0];
    const Value value =
        source.kind == Kind::kSequence ? text_of(source, {&scope}) : evaluate(source, scope);
    node.name.empty() ? bind_names(scope, node.names, value)
                      : scope.find(node.name).assign(node.names[0], value);
  }

  Value evaluate(const Node& node, const Scope& scope) {
    enter(node);
    Value value = evaluate_entered(node, scope);
    --depth_;
    return value;
  }

  // Evaluates a value that will be read in full, and counts steps for its size.
  Value operand(const Node& node, const Scope& scope) {
    Value value = evaluate(node, scope);
    spend(value.string() != nullptr ? value.weight()
          : value.list() != nullptr ? std::ssize(*value.list()) * kBytesInAStep / 8
                                    : 0);
    return value;
  }

  List operands(const Node& node, const Scope& scope) {
    List values;
    for (const Node& child : node.children) values.push_back(operand(child, scope));
    line_ = node.line;
    return values;
  }

  Value evaluate_entered(const Node& node, const Scope& scope) {
    const std::vector<Node>& children = node.children;
    switch (node.kind) {
      case Kind::kLiteral:
        return node.literal;
      case Kind::kVariable: {
        // Templates ask whether a function is defined.
        const Value value = scope.find(node.name);
        return !value.defined() && is_function(node.name) ? Value(true) : value;
      }
      case Kind::kList:
        return operands(node, scope);
      case Kind::kTuple:
        return Value::tuple(operands(node, scope));
      case Kind::kDictionary: {
        const List parts = operands(node, scope);
        Entries entries;
        for (size_t i = 0; i < parts.size(); i += 2)
          put(entries, stored_key(parts[i]), parts[i + 1]);
        return entries;
      }
      case Kind::kItem: {
        const Value container = evaluate(children[0], scope);
        if (container.string() != nullptr) spend(16 * container.weight());
        Value item = item_of(container, evaluate(children[1], scope));
        notice(item);
        return item;
      }
      case Kind::kSlice: {
        const List parts = operands(node, scope);
        return slice_of(parts[0], parts[1], parts[2], parts[3]);
      }
      case Kind::kOperator:
        return operate(node, scope);
      case Kind::kComparison: {
        Value left = operand(children[0], scope);
        for (size_t i = 0; i < node.names.size(); ++i) {
          Value right = operand(children[i + 1], scope);
          spend(std::min(left.weight(), right.weight()));
          if (!compare(node.names[i], left, right)) return false;
          left = std::move(right);
        }
        return true;
      }
      case Kind::kConditional:
        return evaluate(children[evaluate(children[1], scope).truthy() ? 0 : 2], scope);
      default:
        return call(node, scope);
    }
  }

  Value operate(const Node& node, const Scope& scope) {
    const Value left = evaluate(node.children[0], scope);
    if (node.name == "not") return !left.truthy();
    if (node.name == "and" || node.name == "or")
      return left.truthy() == (node.name == "or") ? left : evaluate(node.children[1], scope);
    Value result = calculate(node.name, left, evaluate(node.children[1], scope));
    spend(result.weight());
    return result;
  }

  Value call(const Node& node, const Scope& scope) {
    // Templates ask for the number of messages at every message, so a list's length costs no steps
    // for its size.
    if (node.kind == Kind::kFilter && node.name == "length") {
      const Value subject = evaluate(node.children[0], scope);
      if (subject.list() != nullptr) return std::ssize(*subject.list());
      spend(subject.weight());
      return apply_filter(node.name, subject, {});
    }
    Arguments arguments{operands(node, scope)};
    const size_t unnamed = arguments.positional.size() - node.names.size();
    for (size_t i = 0; i < node.names.size(); ++i)
      put(arguments.named, node.names[i], arguments.positional[unnamed + i]);
    arguments.positional.resize(unnamed);
    Value result;
    if (node.kind == Kind::kCall) {
      const Node* macro = scope.find(node.name).macro();
      result =
          macro != nullptr ? expand(*macro, arguments) : call_function(node.name, arguments, now_);
    } else {
      const Value subject = arguments.positional.front();
      arguments.positional.erase(arguments.positional.begin());
      if (node.kind == Kind::kTest) return apply_test(node.name, subject, arguments);
      result =
          (node.kind == Kind::kFilter ? apply_filter : call_method)(node.name, subject, arguments);
    }
    spend(result.weight());
    return result;
  }

  // A macro sees its arguments and the template's top level.
  Value expand(const Node& macro, const Arguments& arguments) {
    Scope scope{&globals_};
    for (size_t i = 0; i < macro.names.size(); ++i)
      put(scope.variables, macro.names[i],
          arguments.get(i, macro.names[i], evaluate(macro.children[i], scope)));
    return text_of(macro.children.back(), std::move(scope));
  }

  Scope globals_;
  std::time_t now_;
  int line_ = 1;
  int depth_ = 0;
  int64_t steps_ = 0;
  Rendering result_;
  std::unordered_map<const Entries*, size_t> watched_;
  bool in_loop_ = false;
  std::optional<size_t> subject_;  // the watched dictionary of the outermost loop's iteration
};

}  // namespace

Template::Template(std::string_view source) {
  if (source.size() > kLongestSource)
    throw InputError("line 1: a template may have at most {}", human_bytes(kLongestSource));
  root_ = std::make_shared<Node>(parse(source));
}

Rendering Template::render(const Entries& variables, const List& watched, std::time_t now) const {
  return Interpreter(variables, watched, now).run(*root_);
}

}  // namespace zerotrain::jinja
