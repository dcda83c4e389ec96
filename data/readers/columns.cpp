#include "data/readers/columns.h"

#include "core/checksum.h"
#include "core/json.h"
#include "core/regex.h"

namespace zerotrain {
namespace {

using Fields = std::vector<std::string>;

// Each of these decides a record's form.
const Fields& leading_fields() {
  static const Fields kFields = {"text",          "prompt",    "instruction", "messages",
                                 "conversations", "input_ids", "prompt_ids"};
  return kFields;
}

const Fields& list_fields() {
  static const Fields kFields = {
      "messages",       "conversations",   "history",         "input_ids",   "labels",
      "attention_mask", "completion_mask", "assistant_masks", "loss_mask",   "position_ids",
      "seq_lengths",    "prompt_ids",      "chosen_ids",      "rejected_ids"};
  return kFields;
}

const Fields& content_fields() {
  static const Fields kFields = {
      "text",   "prompt",   "completion", "instruction", "input",      "context",
      "output", "response", "history",    "system",      "messages",   "conversations",
      "chosen", "rejected", "input_ids",  "prompt_ids",  "chosen_ids", "rejected_ids"};
  return kFields;
}

bool is_among(const Fields& fields, const std::string& name) {
  return std::ranges::count(fields, lowercase(name)) > 0;
}

bool names_a_form(const Columns& columns) {
  return std::ranges::any_of(columns, [](const auto& entry) {
    return !entry.second.empty() && is_among(leading_fields(), entry.first);
  });
}

// A field that is named takes the place of one that had its name, and a form that is named of
// others.
nlohmann::ordered_json renamed(const nlohmann::ordered_json& record, const Columns& columns,
                               std::set<std::string>& found) {
  auto result = nlohmann::ordered_json::object();
  for (const auto& [key, value] : record.items()) {
    const std::string name = lowercase(key);
    const auto is_source = [&](const auto& entry) { return lowercase(entry.second) == name; };
    for (const auto& entry : columns) {
      if (is_source(entry)) result[*found.insert(entry.first).first] = value;
    }
    if (std::ranges::none_of(columns, is_source) && !columns.contains(name) &&
        !(is_among(leading_fields(), name) && names_a_form(columns)))
      result[key] = value;
  }
  return result;
}

// A cell is text, unless it is under the name of a list or holds messages. An empty answer is none.
nlohmann::ordered_json value_of_cell(const std::string& name, const std::string& text) {
  static const Fields kAnswers = {"completion", "output", "response", "chosen", "rejected"};
  static const Regex kMessages(R"(\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:)", "");
  const bool is_list = is_among(list_fields(), name);
  const bool is_answer = is_among(kAnswers, name);
  if (text.empty() && (is_list || is_answer)) return nullptr;
  if (!is_list && !((is_answer || lowercase(name) == "prompt") && kMessages.matches_start_of(text)))
    return text;
  if (Json::accept(text)) {
    const Json value = parse_json(text, {name});
    const Json& first = value.is_array() && !value.empty() ? value.front() : value;
    const bool is_turn =
        (first.contains("role") || first.contains("from")) &&
        (value.is_array() || lowercase(name) == "chosen" || lowercase(name) == "rejected");
    if (is_list ? value.is_array() : is_turn) return nlohmann::ordered_json::parse(text);
  } else if (text.starts_with("[{'")) {
    throw InputError(
        "its {} is a list as Python prints it, which is not JSON. Save the table as Parquet, or "
        "put that column through json.dumps",
        excerpt(name));
  }
  return text;
}

void add_content(Checksum& checksum, const Json& value) {
  if (!value.is_structured()) {
    checksum.add(as_typed(value)).add("\0", 1);
    return;
  }
  for (const auto& [key, part] : value.items()) {
    if (!part.is_null()) add_content(checksum.add(key), part);
  }
}

}  // namespace

Columns parse_columns(const std::vector<std::string>& lists) {
  Fields known = content_fields();
  std::ranges::copy_if(list_fields(), std::back_inserter(known),
                       [&](const std::string& name) { return !is_among(known, name); });
  known.insert(known.end(), {"tools", "label", "weight", "chat_template_kwargs"});
  Columns columns;
  for (const std::string& entry : split(join(lists, ","), ',')) {
    if (entry.empty()) continue;
    const std::vector<std::string> sides = split(entry, '=');
    if (sides.size() != 2 || !is_among(known, sides[0])) {
      throw InputError(
          "--columns has {}; give FIELD=YOUR_COLUMN, as in prompt=question, where FIELD is {}",
          excerpt(entry), alternatives(known));
    }
    if (!columns.emplace(lowercase(sides[0]), sides[1]).second)
      throw InputError("--columns names {} twice; keep one", sides[0]);
  }
  return columns;
}

void apply_columns(Record& record, const Columns& columns, std::set<std::string>& found) {
  if (record.kind != Record::Kind::kJson || (columns.empty() && !record.all_text)) return;
  auto fields = nlohmann::ordered_json::parse(record.bytes);
  if (!fields.is_object()) return;
  if (!columns.empty()) fields = renamed(fields, columns, found);
  for (const auto& [key, value] : fields.items()) {
    if (record.all_text) value = value_of_cell(key, value);
  }
  record.bytes = fields.dump();
}

uint64_t hash_of_content(const Json& record) {
  Json content = Json::object();
  for (const auto& [key, value] : record.items()) {
    if (is_among(content_fields(), key) && value != Json("")) content[lowercase(key)] = value;
  }
  Checksum checksum;
  add_content(checksum, content);
  return std::stoull(checksum.hex(), nullptr, 16);
}

}  // namespace zerotrain
