// Recursive descent, with Jinja's own precedence.
#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace zerotrain::jinja {
namespace {

using Kind = Node::Kind;
using Words = std::initializer_list<std::string_view>;

// Depth is limited because both the parser and the code that walks the tree recurse.
constexpr int kDeepestNesting = 64;
constexpr int kTallestTree = 256;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(tokens_of(source)) {}

  Node whole() { return statements_until({}); }

 private:
  class Nested {
   public:
    explicit Nested(Parser& parser) : depth_(parser.depth_) {
      if (++depth_ > kDeepestNesting)
        parser.fail(formatted("this is nested more than {} deep", kDeepestNesting));
    }
    ~Nested() { --depth_; }

   private:
    int& depth_;
  };

  const Token& peek(size_t ahead = 0) const {
    return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
  }
  [[noreturn]] void fail(std::string_view problem) const {
    throw InputError("line {}: {}", peek().line, problem);
  }
  [[noreturn]] void expected(std::string_view what) const {
    fail(formatted("expected {}, but found {}", what,
                   peek().kind == Token::Kind::kEnd
                       ? "the end"
                       : formatted("\"{}\"", peek().text.substr(0, 40))));
  }

  bool sees(Words words, size_t ahead = 0) const {
    const Token& token = peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
           std::ranges::count(words, token.text) > 0;
  }
  bool skip(std::string_view word) { return sees({word}) && ++next_ > 0; }
  void expect(std::string_view word) {
    if (!skip(word)) expected(formatted("\"{}\"", word));
  }
  std::string name() {
    if (peek().kind != Token::Kind::kName) expected("a name");
    return tokens_[next_++].text;
  }

  void add(Node& parent, Node child) const {
    parent.height = std::max(parent.height, child.height + 1);
    if (parent.height > kTallestTree)
      fail(formatted("this chains more than {} operations", kTallestTree));
    parent.children.push_back(std::move(child));
  }

  template <class... Children>
  Node make(Kind kind, std::string node_name, Children... children) const {
    Node node{kind, peek().line, std::move(node_name)};
    (add(node, std::move(children)), ...);
    return node;
  }

  Node literal(Value value) const { return {.line = peek().line, .literal = std::move(value)}; }

  // Parses statements up to a tag that starts with one of `enders`, which is left as the next
  // token.
  Node statements_until(Words enders) {
    const Nested nested(*this);
    Node sequence = make(Kind::kSequence, "");
    while (peek().kind != Token::Kind::kEnd) {
      if (peek().kind == Token::Kind::kText) {
        add(sequence, make(Kind::kPrint, "", literal(tokens_[next_++].text)));
      } else if (skip("{{")) {
        add(sequence, make(Kind::kPrint, "", expressions()));
        expect("}}");
      } else {
        expect("{%");
        if (sees(enders)) return sequence;
        add(sequence, statement());
        expect("%}");
      }
    }
    if (enders.size() > 0) expected(formatted("\"{}\"", *enders.begin()));
    return sequence;
  }

  Node body_until(Words enders) {
    expect("%}");
    return statements_until(enders);
  }

  Node body_closed_by(std::string_view ender) {
    Node body = body_until({ender});
    expect(ender);
    return body;
  }

  Node statement() {
    if (skip("if")) return if_statement();
    if (skip("for")) return for_statement();
    if (skip("set")) return set_statement();
    if (skip("macro")) return macro_statement();
    if (skip("break")) return make(Kind::kBreak, "");
    if (skip("continue")) return make(Kind::kContinue, "");
    if (skip("generation")) return body_closed_by("endgeneration");  // transformers' marker
    expected("if, for, set, macro, break, continue or generation");
  }

  Node if_statement() {
    Node node = make(Kind::kIf, "");
    do {
      add(node, expression());
      add(node, body_until({"endif", "elif", "else"}));
    } while (skip("elif"));
    if (skip("else")) add(node, body_until({"endif"}));
    expect("endif");
    return node;
  }

  std::vector<std::string> targets() {
    const bool bracketed = skip("(");
    std::vector<std::string> names = {name()};
    while (skip(",")) names.push_back(name());
    if (bracketed) expect(")");
    return names;
  }

  Node for_statement() {
    Node node = make(Kind::kFor, "");
    node.names = targets();
    expect("in");
    add(node, binary(0));
    add(node, skip("if") ? expression() : literal(true));
    add(node, body_until({"endfor", "else"}));
    add(node, skip("else") ? body_until({"endfor"}) : make(Kind::kSequence, ""));
    expect("endfor");
    return node;
  }

  Node set_statement() {
    Node node = make(Kind::kSet, sees({"."}, 1) ? name() : "");
    if (!node.name.empty()) expect(".");
    node.names = targets();
    add(node, skip("=") ? expressions() : body_closed_by("endset"));
    return node;
  }

  Node macro_statement() {
    Node node = make(Kind::kMacro, name());
    expect("(");
    each_until(")", [&] {
      node.names.push_back(name());
      add(node, skip("=") ? expression() : literal(Undefined{node.names.back()}));
    });
    add(node, body_closed_by("endmacro"));
    return node;
  }

  // Parses comma-separated items up to `closer`. A trailing comma is allowed.
  template <class Item>
  void each_until(std::string_view closer, const Item& item) {
    while (!skip(closer)) {
      item();
      if (!sees({closer})) expect(",");
    }
  }

  // Parses one expression, or a tuple without brackets.
  Node expressions() {
    Node first = expression();
    if (!sees({","})) return first;
    Node tuple = make(Kind::kTuple, "", std::move(first));
    while (skip(",") && !sees({")", "%}", "}}"})) add(tuple, expression());
    return tuple;
  }

  Node expression() {
    const Nested nested(*this);
    Node node = binary(0);
    while (skip("if")) {
      Node condition = binary(0);
      node = make(Kind::kConditional, "", std::move(node), std::move(condition),
                  skip("else") ? expression() : literal({}));
    }
    return node;
  }

  Node binary(size_t level) {
    static const std::array<std::vector<std::string_view>, 7> kLevels = {
        {{"or"},
         {"and"},
         {"==", "!=", "<", "<=", ">", ">=", "in", "not"},
         {"+", "-"},
         {"~"},
         {"*", "/", "//", "%"},
         {"**"}}};
    constexpr size_t kComparison = 2;
    if (level == kLevels.size()) return filtered(signed_operand());
    if (level == kComparison && skip("not")) {
      const Nested nested(*this);
      return make(Kind::kOperator, "not", binary(level));
    }
    Node node = binary(level + 1);
    bool comparing = false;
    while (
        std::ranges::any_of(kLevels[level], [&](std::string_view word) { return sees({word}); })) {
      std::string symbol = tokens_[next_++].text;
      if (symbol == "not") {
        expect("in");
        symbol = "not in";
      }
      if (level != kComparison) {
        node = make(Kind::kOperator, symbol, std::move(node), binary(level + 1));
        continue;
      }
      if (!std::exchange(comparing, true)) node = make(Kind::kComparison, "", std::move(node));
      node.names.push_back(symbol);
      add(node, binary(level + 1));
    }
    return node;
  }

  Node signed_operand() {
    if (!sees({"-", "+"})) return postfixed(primary());
    const Nested nested(*this);
    const std::string sign = tokens_[next_++].text;
    return make(Kind::kOperator, sign, literal(int64_t{0}), signed_operand());
  }

  Node number() {
    const std::string& text = tokens_[next_++].text;
    int64_t whole = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), whole);
    if (error != std::errc()) fail("this number is too large");
    return literal(*end == '\0' ? Value(whole) : Value(std::strtod(text.c_str(), nullptr)));
  }

  Node primary() {
    if (peek().kind == Token::Kind::kNumber) return number();
    if (peek().kind == Token::Kind::kString) {
      std::string text;
      while (peek().kind == Token::Kind::kString) text += tokens_[next_++].text;
      return literal(text);
    }
    if (sees({"true", "True", "false", "False"})) return literal(lowercase(name()) == "true");
    if (skip("none") || skip("None")) return literal(nullptr);
    if (peek().kind == Token::Kind::kName)
      return sees({"("}, 1) ? with_arguments(make(Kind::kCall, name()))
                            : make(Kind::kVariable, name());
    if (skip("(")) {
      Node inner = sees({")"}) ? make(Kind::kTuple, "") : expressions();
      expect(")");
      return inner;
    }
    if (!sees({"[", "{"})) expected("a value");
    const bool is_list = tokens_[next_++].text == "[";
    Node node = make(is_list ? Kind::kList : Kind::kDictionary, "");
    each_until(is_list ? "]" : "}", [&] {
      add(node, expression());
      if (is_list) return;
      expect(":");
      add(node, expression());
    });
    return node;
  }

  Node with_arguments(Node call) {
    if (!skip("(")) return call;
    each_until(")", [&] {
      if (sees({"="}, 1) || !call.names.empty()) {
        call.names.push_back(name());
        expect("=");
      }
      add(call, expression());
    });
    return call;
  }

  Node subscripted(Node container) {
    const auto bound = [&] { return sees({":", "]"}) ? literal(nullptr) : expression(); };
    Node node = make(Kind::kItem, "", std::move(container), bound());
    if (sees({":"})) {
      node.kind = Kind::kSlice;
      while (node.children.size() < 4) add(node, skip(":") ? bound() : literal(nullptr));
    }
    expect("]");
    return node;
  }

  Node postfixed(Node node) {
    while (sees({".", "["})) {
      if (tokens_[next_++].text == "[") {
        node = subscripted(std::move(node));
      } else if (sees({"("}, 1)) {
        node = with_arguments(make(Kind::kMethod, name(), std::move(node)));
      } else {
        node = make(Kind::kItem, "", std::move(node),
                    peek().kind == Token::Kind::kNumber ? number() : literal(name()));
      }
    }
    return node;
  }

  Node filtered(Node node) {
    while (sees({"|", "is"})) {
      if (tokens_[next_++].text == "|") {
        node = with_arguments(make(Kind::kFilter, name(), std::move(node)));
        continue;
      }
      const bool negated = skip("not");
      node = make(Kind::kTest, name(), std::move(node));
      // A test's one argument needs no brackets.
      const bool bare = peek().kind == Token::Kind::kSymbol
                            ? sees({"[", "{"})
                            : !sees({"and", "or", "else", "if", "is", "in", "not"});
      if (bare) {
        add(node, postfixed(primary()));
      } else {
        node = with_arguments(std::move(node));
      }
      if (negated) node = make(Kind::kOperator, "not", std::move(node));
    }
    return node;
  }

  std::vector<Token> tokens_;
  size_t next_ = 0;
  int depth_ = 0;
};

}  // namespace

Node parse(std::string_view source) { return Parser(source).whole(); }

}  // namespace zerotrain::jinja
