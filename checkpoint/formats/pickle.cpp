#include "checkpoint/formats/pickle.h"

#include <bit>
#include <unordered_map>
#include <utility>

#include "core/error.h"

namespace zerotrain {
namespace {

using Kind = PickleNode::Kind;

// One byte of input can make a node or copy a whole tuple, so nodes and copied bytes are bounded.
constexpr size_t kMostNodes = 8'000'000;
constexpr size_t kMostCopiedBytes = size_t{1} << 30;

const PickleNode& none() {
  static const PickleNode kNone;
  return kNone;
}

// The opcodes' names are those of Python's pickletools.
class Machine {
 public:
  Machine(std::string_view bytes, const std::string& origin, std::deque<PickleNode>& nodes)
      : rest_(bytes), origin_(origin), nodes_(nodes) {}

  const PickleNode* run() {
    for (auto opcode = read<uint8_t>(); opcode != '.'; opcode = read<uint8_t>()) {  // STOP
      if (!make_scalar(opcode) && !fill_container(opcode) && !record_object(opcode) &&
          !manage_stack(opcode)) {
        fail(formatted("the opcode {:#04x} is not one that torch.save writes", opcode));
      }
    }
    return pop();
  }

 private:
  bool make_scalar(uint8_t opcode) {
    switch (opcode) {
      case 'N':  // NONE
        return push({});
      case 'G':  // BINFLOAT, which is big-endian
        return push({.kind = Kind::kFloat,
                     .real = std::bit_cast<double>(__builtin_bswap64(read<uint64_t>()))});
      case 0x88:  // NEWTRUE
      case 0x89:  // NEWFALSE
        return push({Kind::kInteger, opcode == 0x88 ? 1 : 0});
      case 'K':  // BININT1
        return push({Kind::kInteger, read<uint8_t>()});
      case 'M':  // BININT2
        return push({Kind::kInteger, read<uint16_t>()});
      case 'J':  // BININT
        return push({Kind::kInteger, read<int32_t>()});
      case 0x8A:  // LONG1
        return push_long(take(read<uint8_t>()));
      case 0x8B:  // LONG4
        return push_long(take(read<uint32_t>()));
      case 0x8C:  // SHORT_BINUNICODE
      case 'C':   // SHORT_BINBYTES
      case 'U':   // SHORT_BINSTRING
        return push({Kind::kText, 0, std::string(take(read<uint8_t>()))});
      case 'X':  // BINUNICODE
      case 'B':  // BINBYTES
      case 'T':  // BINSTRING
        return push({Kind::kText, 0, std::string(take(read<uint32_t>()))});
      case 0x8D:  // BINUNICODE8
      case 0x8E:  // BINBYTES8
      case 0x96:  // BYTEARRAY8
        return push({Kind::kText, 0, std::string(take(read<uint64_t>()))});
      default:
        return false;
    }
  }

  bool fill_container(uint8_t opcode) {
    switch (opcode) {
      case ')':   // EMPTY_TUPLE
      case ']':   // EMPTY_LIST
      case 0x8F:  // EMPTY_SET
        return push({Kind::kSequence});
      case '}':  // EMPTY_DICT
        return push({Kind::kMapping});
      case 0x85:  // TUPLE1
      case 0x86:  // TUPLE2
      case 0x87:  // TUPLE3
        return push({.kind = Kind::kSequence, .items = pop_many(opcode - 0x84)});
      case 't':   // TUPLE
      case 0x91:  // FROZENSET
        return push({.kind = Kind::kSequence, .items = pop_to_mark()});
      case 'a':  // APPEND
        return append(pop_many(1));
      case 'e':   // APPENDS
      case 0x90:  // ADDITEMS
        return append(pop_to_mark());
      case 's':  // SETITEM
        return set_entries(pop_many(2));
      case 'u':  // SETITEMS
        return set_entries(pop_to_mark());
      default:
        return false;
    }
  }

  bool record_object(uint8_t opcode) {
    switch (opcode) {
      case 'c': {  // GLOBAL
        const std::string_view module = line();
        return push({Kind::kName, 0, formatted("{}.{}", module, line())});
      }
      case 0x93: {  // STACK_GLOBAL
        const auto parts = pop_many(2);
        return push({Kind::kName, 0, formatted("{}.{}", parts[0]->text, parts[1]->text)});
      }
      case 'R':     // REDUCE
      case 0x81:    // NEWOBJ
      case 0x92: {  // NEWOBJ_EX
        const auto parts = pop_many(opcode == 0x92 ? 3 : 2);
        return push({Kind::kCall, 0, parts[0]->text, parts[1]->items});
      }
      case 'b': {  // BUILD
        const PickleNode* state = pop();
        top()->state = state;
        return true;
      }
      case 'Q':  // BINPERSID
        return push({.kind = Kind::kPersistentId, .items = pop()->items});
      default:
        return false;
    }
  }

  bool manage_stack(uint8_t opcode) {
    if (opcode == 0x80 || opcode == 0x95) {  // PROTO, FRAME
      take(opcode == 0x80 ? 1 : 8);
    } else if (opcode == '(') {  // MARK
      marks_.push_back(stack_.size());
    } else if (opcode == '0') {  // POP
      pop();
    } else if (opcode == '1') {  // POP_MARK
      pop_to_mark();
    } else if (opcode == 'q' || opcode == 'r' || opcode == 0x94) {  // BINPUT, LONG_BINPUT, MEMOIZE
      const size_t index = opcode == 'q'   ? read<uint8_t>()
                           : opcode == 'r' ? read<uint32_t>()
                                           : memo_.size();
      memo_[index] = top();
    } else if (opcode == 'h' || opcode == 'j') {  // BINGET, LONG_BINGET
      const auto found = memo_.find(opcode == 'h' ? read<uint8_t>() : read<uint32_t>());
      if (found == memo_.end()) fail("it refers to a value that it never stored");
      stack_.push_back(found->second);
    } else {
      return false;
    }
    return true;
  }

  [[noreturn]] void fail(std::string_view problem) const {
    throw InputError("{} cannot be read as a pickle: {}", origin_, problem);
  }

  std::string_view take(size_t count) {
    if (count > rest_.size()) fail("it ends early");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  template <class Number>
  Number read() {
    Number number = 0;
    take(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  std::string_view line() {
    const std::string_view text = take(rest_.find('\n'));
    take(1);
    return text;
  }

  bool push(PickleNode node) {
    copied_bytes_ += node.text.size() + node.items.size() * sizeof(void*);
    if (nodes_.size() == kMostNodes || copied_bytes_ > kMostCopiedBytes)
      fail("it holds too many values");
    stack_.push_back(&nodes_.emplace_back(std::move(node)));
    return true;
  }

  // Little-endian two's complement.
  bool push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push({});
    int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    bytes.copy(reinterpret_cast<char*>(&value), bytes.size());
    return push({Kind::kInteger, value});
  }

  PickleNode* top() const {
    if (stack_.empty()) fail("its stack is empty");
    return stack_.back();
  }

  std::vector<const PickleNode*> pop_many(size_t count) {
    if (count > stack_.size()) fail("its stack is empty");
    std::vector<const PickleNode*> popped(stack_.end() - static_cast<ptrdiff_t>(count),
                                          stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  const PickleNode* pop() { return pop_many(1)[0]; }

  std::vector<const PickleNode*> pop_to_mark() {
    if (marks_.empty()) fail("a mark is missing");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop_many(stack_.size() - mark);
  }

  bool append(const std::vector<const PickleNode*>& items) {
    top()->items.insert(top()->items.end(), items.begin(), items.end());
    return true;
  }

  bool set_entries(const std::vector<const PickleNode*>& keys_and_values) {
    for (size_t i = 0; i + 1 < keys_and_values.size(); i += 2)
      top()->entries.emplace_back(keys_and_values[i], keys_and_values[i + 1]);
    return true;
  }

  std::string_view rest_;
  const std::string& origin_;
  std::deque<PickleNode>& nodes_;
  std::vector<PickleNode*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<size_t, PickleNode*> memo_;
  size_t copied_bytes_ = 0;
};

}  // namespace

const PickleNode& PickleNode::operator[](std::string_view key) const {
  for (const auto& [name, value] : entries) {
    if (name->kind == Kind::kText && name->text == key) return *value;
  }
  return none();
}

const PickleNode& PickleNode::item(size_t index) const {
  return index < items.size() ? *items[index] : none();
}

const PickleNode& PickleNode::entry(int64_t key) const {
  for (const auto& [index, value] : entries) {
    if (index->kind == Kind::kInteger && index->integer == key) return *value;
  }
  return none();
}

const PickleNode& PickleNode::attribute(std::string_view name) const {
  return state != nullptr ? (*state)[name] : none();
}

std::optional<double> PickleNode::number() const {
  if (kind == Kind::kInteger) return static_cast<double>(integer);
  return kind == Kind::kFloat ? std::optional(real) : std::nullopt;
}

Pickle::Pickle(std::string_view bytes, const std::string& origin)
    : root_(Machine(bytes, origin, nodes_).run()) {}

}  // namespace zerotrain
