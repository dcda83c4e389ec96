// Reads Python's pickle format as data. A class or function that a pickle names is only a name
// here, and a call is only a record of its arguments: nothing is ever executed.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <vector>

namespace zerotrain {

struct PickleNode {
  enum class Kind : uint8_t {
    kNone,
    kInteger,
    kFloat,
    kText,
    kSequence,
    kMapping,
    kName,
    kCall,
    kPersistentId
  };

  Kind kind = Kind::kNone;  // also for huge integers, which we never need
  int64_t integer = 0;
  std::string text;  // a string, or the "module.name" of a name or of what was called
  // The items of a tuple, list or set, the arguments of a call, or the parts of a persistent id.
  std::vector<const PickleNode*> items;
  // The entries of a dict, or those set on a call's result, as an OrderedDict's are.
  std::vector<std::pair<const PickleNode*, const PickleNode*>> entries;
  double real = 0;
  const PickleNode* state = nullptr;  // what an object was given after it was made

  // Looking up a missing key or index gives a None node, so that lookups can be chained.
  const PickleNode& operator[](std::string_view key) const;
  const PickleNode& entry(int64_t key) const;
  const PickleNode& item(size_t index) const;
  const PickleNode& attribute(std::string_view name) const;

  bool is_none() const { return kind == Kind::kNone; }
  // The value of an integer or a float.
  std::optional<double> number() const;
};

class Pickle {
 public:
  // Reads the binary protocols, 2 to 5. Throws InputError with a message that starts with `origin`.
  Pickle(std::string_view bytes, const std::string& origin);
  Pickle(const Pickle&) = delete;

  const PickleNode& root() const { return *root_; }

 private:
  std::deque<PickleNode> nodes_;  // flat, so that neither depth nor cycles matter
  const PickleNode* root_ = nullptr;
};

}  // namespace zerotrain
