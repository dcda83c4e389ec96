#include "core/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <sstream>

#include "core/text.h"

namespace zerotrain {
namespace {

class YamlConverter {
 public:
  explicit YamlConverter(bool reads_numbers) : reads_numbers_(reads_numbers) {}

  // Aliases can make a short text stand for a huge tree, or an endless one.
  Json convert(const YAML::Node& node, int depth = 0) {
    if (depth > 64 || --nodes_left_ < 0)
      throw YAML::Exception(node.Mark(), "it is too large, or nested too deep");
    if (node.IsNull()) return nullptr;
    if (node.IsScalar()) return scalar(node);
    Json value = node.IsSequence() ? Json::array() : Json::object();
    for (const auto& item : node) {
      if (node.IsSequence()) {
        value.push_back(convert(item, depth + 1));
      } else if (!value.emplace(as_valid_utf8(item.first.Scalar()), convert(item.second, depth + 1))
                      .second) {
        throw YAML::Exception(item.first.Mark(), formatted("the key {} is repeated. Keep one",
                                                           excerpt(item.first.Scalar())));
      }
    }
    return value;
  }

 private:
  Json scalar(const YAML::Node& node) const {
    const std::string& text = node.Scalar();
    const bool is_plain = node.Tag() == "?";
    if (const std::string word = lowercase(text); is_plain && (word == "true" || word == "false"))
      return word == "true";
    std::string digits = text;
    if (!text.starts_with('_')) std::erase(digits, '_');  // as in 1_024
    Json number = Json::parse(digits, nullptr, /*allow_exceptions=*/false);
    return is_plain && reads_numbers_ && number.is_number() ? number : Json(as_valid_utf8(text));
  }

  bool reads_numbers_;
  int64_t nodes_left_ = 1 << 20;
};

// yaml-cpp takes a stray comma for an empty document, and never moves past it. LoadAll would then
// fill the memory, so the text is first read without building anything.
class ProgressCheck final : YAML::EventHandler {
 public:
  explicit ProgressCheck(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    while (parser.HandleNextDocument(*this)) continue;
  }

 private:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;
  using Style = YAML::EmitterStyle::value;

  void OnDocumentStart(Mark mark) override {
    if (mark.pos == std::exchange(last_start_, mark.pos))
      throw YAML::Exception(mark, "a character, such as a comma, is outside any value. Remove it");
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark, YAML::anchor_t) override {}
  void OnAlias(Mark, YAML::anchor_t) override {}
  void OnScalar(Mark, Text, YAML::anchor_t, Text) override {}
  void OnSequenceStart(Mark, Text, YAML::anchor_t, Style) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(Mark, Text, YAML::anchor_t, Style) override {}
  void OnMapEnd() override {}

  int last_start_ = -1;
};

// Names the characters that look like white space, but are not that to the parser.
const char* hidden_cause(const std::string& text) {
  if (text.find(":\u00A0") != std::string::npos || text.find("\n\u00A0") != std::string::npos)
    return ". The file has no-break spaces. Replace them with plain ones";
  return "";
}

Json reading_yaml(const std::string& text, const std::string& origin,
                  const std::function<Json()>& read) {
  try {
    return read();
  } catch (const YAML::Exception& error) {
    throw InputError("{}, line {}: cannot read the YAML: {}{}", origin, error.mark.line + 1,
                     error.msg, hidden_cause(text));
  }
}

}  // namespace

Json parse_yaml(const std::string& text, const std::string& origin) {
  return reading_yaml(text, origin, [&] {
    std::string lines = text;  // yaml-cpp does not take a carriage return alone for a line's end
    if (text.find('\n') == std::string::npos) std::ranges::replace(lines, '\r', '\n');
    const ProgressCheck check(lines);
    std::vector<YAML::Node> documents = YAML::LoadAll(lines);
    const auto others = std::ranges::count(documents, false, &YAML::Node::IsNull);
    const auto first = std::ranges::find(documents, false, &YAML::Node::IsNull);
    if (others > 1)
      throw YAML::Exception(documents.back().Mark(), "it has several documents. Keep one");
    return others == 0 ? Json() : YamlConverter(/*reads_numbers=*/true).convert(*first);
  });
}

Json yaml_section(const std::string& text, const std::string& key, const std::string& origin) {
  return reading_yaml(text, origin, [&] {
    const YAML::Node all = YAML::Load(text);
    return all.IsMap() && all[key] ? YamlConverter(/*reads_numbers=*/false).convert(all[key])
                                   : Json();
  });
}

}  // namespace zerotrain
