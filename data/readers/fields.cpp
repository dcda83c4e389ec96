#include "data/readers/fields.h"

#include <algorithm>

#include "core/regex.h"
#include "data/readers/columns.h"
#include "data/readers/json_text.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

struct Cell {
  std::string column;  // as the file names it
  Json value;
  std::string text;  // the value as JSON text
};

using FieldList = std::initializer_list<const char*>;

bool is_white_space(const Json& value) {
  return value.is_string() &&
         value.get_ref<const std::string&>().find_first_not_of(" \t\r\n") == std::string::npos;
}

std::vector<Cell> cells_of(const Record& record, const Json& parsed, const Columns& columns) {
  std::vector<Cell> cells;
  for (const auto& [key, text] : members_of(record.bytes)) {
    if (may_be_read(key, columns)) cells.push_back({key, parsed[key], std::string(text)});
  }
  for (const auto& [key, text] : record.table->partition) {
    const auto is_same = [&](const Cell& cell) { return lowercase(cell.column) == lowercase(key); };
    if (!may_be_read(key, columns) || std::ranges::any_of(cells, is_same)) continue;
    if (first_invalid_utf8(text)) throw InputError("the name of its folder is not UTF-8 text");
    cells.push_back({key, text, Json(text).dump()});
  }
  return cells;
}

// Keeps the entries of `columns` that the cells have. The other fields go by their standard names.
Columns columns_among(const std::vector<Cell>& cells, Columns columns) {
  std::erase_if(columns, [&](const auto& entry) {
    return !entry.second.empty() && std::ranges::none_of(cells, [&](const Cell& cell) {
      return lowercase(cell.column) == lowercase(entry.second);
    });
  });
  return columns;
}

// Whether the text starts as a list of turns does, in JSON or as Python prints it.
bool looks_like_turns(const std::string& text) {
  static const Regex kOpening(R"(\s*\[?\s*\{\s*["'])", "");
  static const Regex kRole(
      R"((?i)["'](role|from)["']\s*:\s*["'](system|developer|user|human|assistant|gpt|model|bot|tool|observation|function|function_call)["'])",
      "");
  static const Regex kBody(R"((?i)["'](content|value|tool_calls)["']\s*:)", "");
  return kOpening.matches_start_of(text) && kRole.is_found_in(text) && kBody.is_found_in(text);
}

bool is_turn_object(const Json& value) {
  return value.is_object() && std::ranges::any_of(FieldList{"role", "Role", "from", "From"},
                                                  [&](auto key) { return value.contains(key); });
}

// If a cell holds JSON text whose value `accepts` approves, replaces the text with that value.
void decode_cell(Cell& cell, const std::function<bool(const Json&)>& accepts) {
  std::string text = with_null_for_nan(cell.value.get<std::string>());
  if (Json::accept(text)) {
    Json value = parse_json(text, {cell.column});
    if (accepts(value)) cell = {cell.column, std::move(value), std::move(text)};
  } else if (text.starts_with("[{'") && text.ends_with("}]")) {
    throw InputError(
        "its {} is a list as Python prints it, which is not JSON. Save the lists themselves as "
        "Parquet, or put that column through json.dumps",
        excerpt(cell.column));
  }
}

// Detects null padding: a table gives each turn every key that any turn has, and each tool every
// parameter that any tool has.
bool shows_padding(const Json& value) {
  if (!value.is_structured()) return false;
  if (value.is_object()) {
    const auto properties = value.find("properties");
    if (properties != value.end() && properties->is_object() && value.contains("type") &&
        std::ranges::any_of(*properties, &Json::is_null))
      return true;
    if (value.contains("role"))
      return value["role"] == "user" && value.contains("tool_calls") &&
             value["tool_calls"].is_null();
  }
  return std::ranges::any_of(value, shows_padding);
}

bool has_null_argument(const Json& value) {
  if (!value.is_structured()) return false;
  const auto arguments = value.find("arguments");
  if (arguments != value.end() && arguments->is_object())
    return std::ranges::any_of(*arguments, &Json::is_null);
  return std::ranges::any_of(value, has_null_argument);
}

void drop_null_members(Cell& cell) {
  using Ordered = nlohmann::ordered_json;
  const std::function<void(Ordered&)> drop = [&](Ordered& value) {
    if (!value.is_structured()) return;
    for (auto part = value.begin(); part != value.end();) {
      drop(*part);
      part = value.is_object() && part->is_null() ? value.erase(part) : std::next(part);
    }
  };
  Ordered value = Ordered::parse(cell.text);
  drop(value);
  cell.text = value.dump();
  cell.value = Json::parse(cell.text);
}

// A record's cells, by their fields.
class FieldCells {
 public:
  void add(const std::string& field, Cell cell) {
    // An empty "text" is a blank line of a document, not a missing value.
    const bool is_blank = cell.value.is_null() || (field != "text" && is_white_space(cell.value));
    if (is_blank) {
      blank_columns_[field] = cell.column;
    } else if (has({field.c_str()}) && cells_[field].value != cell.value) {
      throw InputError("two columns are called {}; rename one", excerpt(cell.column));
    } else {
      cells_[field] = std::move(cell);
    }
  }

  // Decodes lists that were saved as JSON text. A format without lists saves them so, and so does a
  // table whose rows differ in shape.
  void decode_text() {
    for (auto& [field, cell] : cells_) {
      if (!cell.value.is_string()) continue;
      const auto& text = cell.value.get_ref<const std::string&>();
      const bool is_side = field == "chosen" || field == "rejected" || field == "rejected_response";
      if (holds_a_list(field)) {
        decode_cell(cell, &Json::is_array);
      } else if (field == "label" && (lowercase(text) == "true" || lowercase(text) == "false")) {
        cell = {cell.column, lowercase(text) == "true", lowercase(text)};
      } else if ((is_side || field == "prompt") && looks_like_turns(text)) {
        decode_cell(cell, [&](const Json& value) {
          return value.is_array() ? std::ranges::all_of(value, is_turn_object)
                                  : is_side && is_turn_object(value);
        });
      }
    }
    decode_completion();
  }

  void refuse_blank_answer_or_prompt() {
    if (has({"input_ids", "messages", "conversations"})) return;
    const bool has_output = has({"output", "response"});
    // Alpaca's question may be all in its input.
    if (has_output && has({"input", "context"}) && blank_columns_.contains("instruction"))
      cells_.try_emplace("instruction", Cell{"instruction", "", R"("")"});
    if (has({"instruction"})) return has_output ? void() : refuse_blank({"output", "response"});
    if (has({"prompt"}) && has({"completion"})) return;
    if (has({"prompt", "completion"})) refuse_blank({"prompt", "completion"});
    if (has_output) refuse_blank({"instruction"});
    if (has({"text"}) && !is_white_space(cells_["text"].value)) return;
    refuse_blank({"messages", "conversations", "input_ids", "instruction", "prompt"});
    // CSV cannot tell a null text from an empty one.
    if (blank_columns_.contains("text")) cells_.try_emplace("text", Cell{"text", "", R"("")"});
  }

  void refuse_blank_prompt() {
    if (has({"input", "context"}) && blank_columns_.contains("instruction"))
      cells_.try_emplace("instruction", Cell{"instruction", "", R"("")"});
    const FieldList prompts = {"prompt_ids", "input_ids",   "messages", "conversations",
                               "prompt",     "instruction", "text"};
    if (!has(prompts)) refuse_blank(prompts);
  }

  void refuse_blank_part_of_pair() {
    if (has({"chosen_ids", "rejected_response", "rejected_messages", "non_preferred_output"}))
      return;
    refuse_blank({"chosen", "rejected", "rejected_response", "rejected_messages"});
    const FieldList prompts = {"prompt", "instruction", "messages", "conversations"};
    const bool may_be_whole_chats = has({"chosen"}) && cells_["chosen"].value.is_array();
    if (!has(prompts) && !may_be_whole_chats) refuse_blank(prompts);
  }

  RecordFields finish() && {
    const auto with_null = [&](bool (*test)(const Json&)) {
      return std::ranges::any_of(cells_, [&](const auto& entry) {
        return entry.second.text.find("null") != std::string::npos && test(entry.second.value);
      });
    };
    if (with_null(shows_padding)) {
      for (auto& [field, cell] : cells_) drop_null_members(cell);
    }
    RecordFields fields{Json::object(), "{", with_null(has_null_argument)};
    for (auto& [field, cell] : cells_) {
      fields.text += formatted("{}\"{}\":{}", fields.values.empty() ? "" : ",", field, cell.text);
      fields.values[field] = std::move(cell.value);
    }
    fields.text += '}';
    return fields;
  }

 private:
  bool has(FieldList fields) const {
    return std::ranges::any_of(fields, [&](const char* field) { return cells_.contains(field); });
  }

  // After a prompt that is text, a chat in JSON may be just what the model is asked to write.
  void decode_completion() {
    if (!has({"prompt"}) || !has({"completion"})) return;
    Cell& cell = cells_["completion"];
    if (!cell.value.is_string() || !looks_like_turns(cell.value)) return;
    const bool follows_turns = cells_["prompt"].value.is_array();
    decode_cell(cell, [&](const Json& value) {
      return value.is_array() && std::ranges::all_of(value, is_turn_object) &&
             (follows_turns || value.front().value("role", Json()) == "assistant");
    });
    if (cell.value.is_array() && !follows_turns) {
      throw InputError(
          "its {} is a list of turns, and its {} is not. Make both lists, or both text",
          excerpt(cell.column), excerpt(cells_["prompt"].column));
    }
  }

  void refuse_blank(FieldList fields) const {
    for (const char* field : fields) {
      if (blank_columns_.contains(field) && !has({field}))
        throw InputError("its {} is blank. Fill it in, or remove the record",
                         excerpt(blank_columns_.at(field)));
    }
  }

  std::map<std::string, Cell> cells_;
  std::map<std::string, std::string> blank_columns_;  // from a field to its blank column's name
};

}  // namespace

RecordFields fields_of(const Record& record, const Json& parsed, const DataOptions& options,
                       std::set<std::string>& found) {
  if (!parsed.is_object()) return {parsed, record.bytes};
  const std::vector<Cell> cells = cells_of(record, parsed, options.columns);
  const Columns present = columns_among(cells, options.columns);
  for (const auto& [field, own] : present) found.insert(field);

  FieldCells fields;
  for (const Cell& cell : cells) {
    for (const std::string& field :
         fields_from(cell.column, options.columns_are_optional ? present : options.columns))
      fields.add(field, cell);
  }
  fields.decode_text();
  if (options.prompts) {
    fields.refuse_blank_prompt();
  } else {
    options.pairs ? fields.refuse_blank_part_of_pair() : fields.refuse_blank_answer_or_prompt();
  }
  return std::move(fields).finish();
}

std::string describe_columns(const Record& record, const Json& parsed) {
  constexpr size_t kMostColumnsNamed = 40;
  std::set<std::string> names;
  for (const auto& [name, value] : parsed.items()) names.insert(name);
  for (const auto& [name, text] : record.table->partition) names.insert(name);
  const std::span unread(record.table->unread);
  for (const std::string& name : unread.first(std::min(unread.size(), kMostColumnsNamed)))
    names.insert(name);
  return Json(names).dump(-1, ' ', true, Json::error_handler_t::replace).substr(0, 400);
}

}  // namespace zerotrain
