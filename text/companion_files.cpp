#include "text/companion_files.h"

#include <set>

#include "core/regex.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

constexpr const char* kAddedTokens = "added_tokens.json";

// A class of another repository, "org/name--module.Class", has no local file and is skipped.
std::vector<std::string> modules_in_auto_map(const Path& file) {
  const Json settings = Json::parse(read_text_file(file), nullptr, /*allow_exceptions=*/false);
  if (!settings.contains("auto_map")) return {};
  std::vector<std::string> modules;
  for (const Json& entry : settings["auto_map"].flatten()) {
    const std::string name = as_typed(entry);
    if (is_ascii_match(name, R"(\w+\.\w+)")) modules.push_back(name.substr(0, name.find('.')));
  }
  return modules;
}

// Finds a Python file's relative imports, as transformers does.
std::vector<std::string> modules_imported_by(const Path& file) {
  const std::string code = File::open_for_reading(file).read_rest();
  if (first_invalid_utf8(code)) return {};
  const Regex relative(R"((?m)^\s*(?:from|import)\s+\.\K[A-Za-z0-9_]+)", "");
  std::vector<std::string> modules;
  for (auto name = relative.find_nonempty(code); name;
       name = relative.find_nonempty(code, name->end))
    modules.push_back(code.substr(name->begin, name->size()));
  return modules;
}

}  // namespace

const std::vector<std::string>& companion_file_names() {
  static const std::vector<std::string> kNames = {kModelConfig,
                                                  kGenerationConfig,
                                                  kTokenizerFile,
                                                  kTokenizerConfig,
                                                  kAddedTokens,
                                                  kSpecialTokens,
                                                  "vocab.json",
                                                  "merges.txt",
                                                  "tokenizer.model",
                                                  kChatTemplateFile,
                                                  kToolsTemplateFile,
                                                  kProcessorTemplateFile,
                                                  kTekkenFile,
                                                  "preprocessor_config.json",
                                                  "processor_config.json",
                                                  "video_preprocessor_config.json"};
  return kNames;
}

void for_each_code_file(const Path& folder, const std::function<void(const std::string&)>& visit) {
  std::vector<std::string> modules;
  for (const std::string& name : companion_file_names()) {
    if (name.ends_with("config.json") && is_regular_file(folder / name))
      std::ranges::move(modules_in_auto_map(folder / name), std::back_inserter(modules));
  }
  for (std::set<std::string> seen; !modules.empty();) {
    const std::string name = modules.back() + ".py";
    modules.pop_back();
    if (!seen.insert(name).second) continue;
    visit(name);
    if (exists(folder / name))
      std::ranges::move(modules_imported_by(folder / name), std::back_inserter(modules));
  }
}

CompanionFiles::CompanionFiles(const Path& folder) : folder_(folder) {
  const auto add = [&](const std::string& name) {
    if (exists(folder / name)) files_[name] = folder / name;
  };
  std::ranges::for_each(companion_file_names(), add);
  for_each_code_file(folder, add);
}

// The base model's files that transformers would prefer to the adapter's must be dropped too.
void CompanionFiles::overlay(const Path& adapter) {
  CompanionFiles own(adapter);
  own.files_.erase(kModelConfig);
  if (own.find(kTokenizerConfig)) {
    for (const char* name : {kSpecialTokens, kAddedTokens}) files_.erase(name);
  }
  if (own.find(kTokenizerFile)) files_.erase(kTekkenFile);
  if (own.find(kChatTemplateFile) || own.tokenizer_settings().contains("chat_template")) {
    for (const char* name : {kChatTemplateFile, kToolsTemplateFile, kProcessorTemplateFile})
      files_.erase(name);
  }
  if (!own.files_.empty()) folder_ = adapter;
  for (const auto& [name, path] : own.files_) files_[name] = path;
}

std::optional<Path> CompanionFiles::find(const std::string& name) const {
  const auto found = files_.find(name);
  return found == files_.end() ? std::nullopt : std::optional(found->second);
}

Json CompanionFiles::tokenizer_settings() const {
  Json settings = Json::object();
  for (const char* name : {kSpecialTokens, kTokenizerConfig}) {
    const std::optional<Path> path = find(name);
    if (!path) continue;
    const Json file = read_json_object(*path);
    for (const auto& [key, value] : file.items()) {
      if (!value.is_null()) settings[key] = value;
    }
  }
  if (!eos_token.empty()) settings["eos_token"] = eos_token;
  return settings;
}

}  // namespace zerotrain
