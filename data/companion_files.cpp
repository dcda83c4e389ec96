#include "data/companion_files.h"

namespace zerotrain {
namespace {

constexpr const char* kSpecialTokens = "special_tokens_map.json";
constexpr const char* kAddedTokens = "added_tokens.json";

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
                                                  "tekken.json",
                                                  "preprocessor_config.json",
                                                  "processor_config.json",
                                                  "video_preprocessor_config.json"};
  return kNames;
}

CompanionFiles::CompanionFiles(const Path& folder) : folder_(folder) {
  for (const std::string& name : companion_file_names()) {
    if (exists(folder / name)) files_[name] = folder / name;
  }
}

// The base's files that transformers would prefer to the adapter's must go too.
void CompanionFiles::overlay(const Path& adapter) {
  CompanionFiles own(adapter);
  own.files_.erase(kModelConfig);
  if (own.find(kTokenizerConfig)) {
    for (const char* name : {kSpecialTokens, kAddedTokens}) files_.erase(name);
  }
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
  return settings;
}

}  // namespace zerotrain
