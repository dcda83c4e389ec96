#include "data/encoding/token_lists.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>
#include <vector>

#include "zerotrain/tokens.h"

namespace zerotrain {
namespace {

// Integers are read as doubles, since a column with a missing value is saved as floats.
using Numbers = std::vector<double>;

std::optional<Numbers> whole_numbers(const Json& record, std::string_view name) {
  const Json* list = field(record, name);
  if (list == nullptr) return std::nullopt;
  if (!list->is_array())
    throw InputError("\"{}\" must be a list of integers, not {}", name, excerpt(*list));
  Numbers numbers;
  for (const Json& value : *list) {
    if (value.is_boolean() && name.find("mask") != std::string_view::npos) {
      numbers.push_back(value.get<bool>() ? 1 : 0);
    } else if (value.is_number() && value == std::floor(value.get<double>())) {
      numbers.push_back(value);
    } else {
      throw InputError("\"{}\" must be a list of integers, but holds {}", name, excerpt(value));
    }
  }
  return numbers;
}

std::optional<Numbers> one_for_each_token(const Json& record, std::string_view name,
                                          size_t tokens) {
  std::optional<Numbers> numbers = whole_numbers(record, name);
  if (numbers && numbers->size() != tokens) {
    throw InputError("\"{}\" has {} entries and \"input_ids\" has {}; they must be equally long",
                     name, numbers->size(), tokens);
  }
  return numbers;
}

Numbers labels_of(const Json& record, const Numbers& tokens, int64_t vocabulary) {
  Numbers labels = one_for_each_token(record, "labels", tokens.size()).value_or(tokens);
  for (const double label : labels) {
    if (label != kIgnoredLabel) check_token_id(label, "labels", vocabulary);
  }
  for (const char* name : {"completion_mask", "assistant_masks", "loss_mask"}) {
    const std::optional<Numbers> mask = one_for_each_token(record, name, tokens.size());
    for (size_t i = 0; mask && i < tokens.size(); ++i) {
      if ((*mask)[i] != 0 && (*mask)[i] != 1)
        throw InputError("\"{}\" must hold only 0 and 1, but holds {}", name, (*mask)[i]);
      if ((*mask)[i] == 0) labels[i] = kIgnoredLabel;
    }
  }
  return labels;
}

// Reads the positions from "position_ids", or from the "seq_lengths" that TRL's packing writes.
std::optional<Numbers> positions_of(const Json& record, size_t tokens) {
  if (field(record, "position_ids") != nullptr)
    return one_for_each_token(record, "position_ids", tokens);
  const std::optional<Numbers> lengths = whole_numbers(record, "seq_lengths");
  if (!lengths) return std::nullopt;
  Numbers positions;
  for (const double length : *lengths) {
    for (int64_t i = 0; static_cast<double>(i) < length && positions.size() <= tokens; ++i)
      positions.push_back(static_cast<double>(i));
  }
  if (positions.size() != tokens)
    throw InputError(R"("seq_lengths" must add up to the {} of "input_ids")", tokens);
  return positions;
}

}  // namespace

const Json* field(const Json& record, std::string_view name) {
  for (auto entry = record.begin(); record.is_object() && entry != record.end(); ++entry) {
    if (!entry->is_null() && lowercase(entry.key()) == name) return &*entry;
  }
  return nullptr;
}

EncodedRecord encode_token_lists(const Json& record, int64_t vocabulary) {
  const Numbers tokens = whole_numbers(record, "input_ids").value();
  for (const double id : tokens) check_token_id(id, "input_ids", vocabulary);
  const Numbers labels = labels_of(record, tokens, vocabulary);
  const std::optional<Numbers> positions = positions_of(record, tokens.size());
  // The mask is 0 for padding. Some packers number the sequences in it: 1, 2, 3 and so on.
  const Numbers attention = one_for_each_token(record, "attention_mask", tokens.size())
                                .value_or(Numbers(tokens.size(), 1));

  EncodedRecord encoded{EncodedRecord::Shape::kPack, {LabelledTokens()}};
  double attended = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (attention[i] == 0) continue;
    const bool starts_sequence = std::exchange(attended, attention[i]) != attention[i] ||
                                 (positions && (*positions)[i] == 0);
    if (starts_sequence && !encoded.sequences.back().tokens.empty())
      encoded.sequences.emplace_back();
    LabelledTokens& sequence = encoded.sequences.back();
    if (positions && (*positions)[i] != static_cast<double>(sequence.tokens.size())) {
      throw InputError(
          "\"position_ids\" has {} for token {}, where {} is expected. Each sequence must count up "
          "from 0; other positions are not implemented",
          (*positions)[i], i + 1, sequence.tokens.size());
    }
    sequence.tokens.push_back(static_cast<int32_t>(tokens[i]));
    sequence.labels.push_back(static_cast<int32_t>(labels[i]));
  }
  return encoded;
}

void check_token_id(double id, std::string_view source, int64_t vocabulary) {
  if (id >= 0 && id < static_cast<double>(vocabulary)) return;
  throw InputError(
      "the token id {} in {} is outside the model's vocabulary of {} (ids 0 to {}). Tokenise with "
      "this model's tokenizer",
      id, source, vocabulary, vocabulary - 1);
}

}  // namespace zerotrain
