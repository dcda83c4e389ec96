// The files beside a model's weights: its config, its tokenizer and its chat templates.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"

namespace zerotrain {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kTokenizerFile = "tokenizer.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kSpecialTokens = "special_tokens_map.json";
constexpr const char* kProcessorTemplateFile = "chat_template.json";
constexpr const char* kChatTemplateFile = "chat_template.jinja";
constexpr const char* kToolsTemplateFile = "additional_chat_templates/tool_use.jinja";
constexpr const char* kTekkenFile = "tekken.json";

const std::vector<std::string>& companion_file_names();

// Calls `visit` with each Python file that the configs' auto_map leads to, before that file is read
// for its imports.
void for_each_code_file(const Path& folder, const std::function<void(const std::string&)>& visit);

class CompanionFiles {
 public:
  CompanionFiles() = default;
  explicit CompanionFiles(const Path& folder);

  // An adapter's files replace those of its base model, except for the model's config.
  void overlay(const Path& adapter);

  const Path& folder() const { return folder_; }  // for messages
  const std::map<std::string, Path>& all() const { return files_; }
  std::optional<Path> find(const std::string& name) const;
  // Merges tokenizer_config.json over special_tokens_map.json.
  Json tokenizer_settings() const;

  std::vector<std::string> new_tokens;  // special tokens to append to the tokenizer's own
  std::string eos_token;  // if this is not empty, it replaces the tokenizer's end-of-text token

 private:
  Path folder_;
  std::map<std::string, Path> files_;
};

}  // namespace zerotrain
