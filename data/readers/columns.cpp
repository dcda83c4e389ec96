#include "data/readers/columns.h"

#include <algorithm>
#include <charconv>

#include "core/json.h"

namespace zerotrain {
namespace {

enum FieldTrait : uint8_t {
  kLeads = 1,     // the field decides a record's form
  kContent = 2,   // see holds_content
  kList = 4,      // see holds_a_list
  kNameable = 8,  // --columns may name the field
};

// Lists every field that the encoding of records looks at. No other column reaches that code.
const std::map<std::string, int>& traits_of_fields() {
  static const std::map<std::string, int> kTraits = [] {
    std::map<std::string, int> traits;
    const auto add = [&](int bits, std::string_view fields) {
      for (const std::string& field : split(fields, ' ')) traits[field] = bits;
    };
    add(kNameable | kContent | kLeads, "text prompt instruction");
    add(kNameable | kContent | kLeads | kList, "messages conversations input_ids prompt_ids");
    add(kNameable | kContent, "completion input context output response system chosen rejected");
    add(kNameable | kContent | kList, "history chosen_ids rejected_ids");
    add(kNameable | kList, "labels attention_mask position_ids seq_lengths");
    add(kNameable | kList, "completion_mask assistant_masks loss_mask");
    add(kNameable, "tools label weight chat_template_kwargs");
    add(kList, "rejected_messages preferred_output non_preferred_output");
    add(0, "rejected_response functions");
    // These are looked at only to refuse the record.
    add(kList, "loss_masks loss_weights train_mask images videos audios");
    add(0, "image video audio kto_tag question query problem");
    return traits;
  }();
  return kTraits;
}

bool has_trait(const std::string& field, FieldTrait trait) {
  const auto entry = traits_of_fields().find(field);
  return entry != traits_of_fields().end() && (entry->second & trait) != 0;
}

std::string without_percent_escapes(std::string_view text) {
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    uint8_t byte = 0;
    const bool is_escape =
        text[at] == '%' && at + 2 < text.size() &&
        std::from_chars(&text[at + 1], &text[at + 2] + 1, byte, 16).ptr == &text[at + 2] + 1;
    plain += is_escape ? static_cast<char>(byte) : text[at];
    if (is_escape) at += 2;
  }
  return plain;
}

}  // namespace

Columns parse_columns(const std::vector<std::string>& lists) {
  Columns columns;
  for (const std::string& entry : split(join(lists, ","), ',')) {
    if (entry.empty()) continue;
    const std::vector<std::string> sides = split(entry, '=');
    if (sides.size() != 2 || !has_trait(lowercase(sides[0]), kNameable)) {
      std::vector<std::string> known;
      for (const auto& [field, traits] : traits_of_fields()) {
        if (has_trait(field, kNameable)) known.push_back(field);
      }
      throw InputError(
          "--columns has {}; give FIELD=YOUR_COLUMN, as in prompt=question, where FIELD is {}",
          excerpt(entry), alternatives(known));
    }
    if (!columns.emplace(lowercase(sides[0]), sides[1]).second)
      throw InputError("--columns names {} twice; keep one", sides[0]);
  }
  return columns;
}

// A column that --columns names for a field replaces the column with that field's standard name. If
// --columns names a field that decides the record's form, the other such fields are ignored.
std::vector<std::string> fields_from(const std::string& column, const Columns& columns) {
  const std::string name = lowercase(column);
  std::vector<std::string> fields;
  bool names_a_form = false;
  for (const auto& [field, own] : columns) {
    if (own.empty()) continue;
    if (lowercase(own) == name) fields.push_back(field);
    names_a_form = names_a_form || has_trait(field, kLeads);
  }
  if (fields.empty() && traits_of_fields().contains(name) && !columns.contains(name) &&
      !(names_a_form && has_trait(name, kLeads)))
    fields.push_back(name);
  return fields;
}

bool may_be_read(const std::string& column, const Columns& columns) {
  return traits_of_fields().contains(lowercase(column)) || !fields_from(column, columns).empty();
}

bool holds_a_list(const std::string& field) { return has_trait(field, kList); }

bool holds_content(const std::string& field) { return has_trait(field, kContent); }

std::vector<std::pair<std::string, std::string>> partition_of(const Path& file) {
  std::vector<std::pair<std::string, std::string>> columns;
  for (Path folder = absolute(file).lexically_normal().parent_path();;
       folder = folder.parent_path()) {
    const std::string name = folder.filename();
    const size_t equals = name.find('=');
    if (equals == std::string::npos) return columns;
    const std::string value = without_percent_escapes(name.substr(equals + 1));
    columns.emplace_back(without_percent_escapes(name.substr(0, equals)),
                         value == "__HIVE_DEFAULT_PARTITION__" ? "" : value);
  }
}

}  // namespace zerotrain
