#include "hub/settings.h"

#include "core/text.h"

namespace zerotrain {
namespace {

// Reads a variable by its current name, or else by its deprecated one.
std::optional<std::string> setting(const char* name, const char* former_name) {
  return environment(name) ? environment(name) : environment(former_name);
}

bool is_on(const std::optional<std::string>& value) {
  const std::string word = lowercase(value.value_or(""));
  return word == "1" || word == "true" || word == "yes" || word == "on";
}

// Expands a leading "~", since no shell does so for a Dockerfile's or a service's variable.
Path path_in(const std::optional<std::string>& value, const Path& otherwise) {
  if (!value) return otherwise;
  const std::optional<std::string> home = environment("HOME");
  return home && (*value + '/').starts_with("~/") ? *home + value->substr(1) : *value;
}

Path hub_home() { return path_in(environment("HF_HOME"), user_cache_folder() / "huggingface"); }

}  // namespace

std::string hub_endpoint() {
  const std::string endpoint = environment("HF_ENDPOINT").value_or("https://huggingface.co");
  return endpoint.substr(0, endpoint.find_last_not_of("/ ") + 1);
}

Path hub_cache() {
  return path_in(setting("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), hub_home() / "hub");
}

bool hub_is_offline() { return is_on(setting("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")); }

bool datasets_are_offline() { return is_on(environment("HF_DATASETS_OFFLINE")); }

bool hub_token_is_withheld() { return is_on(environment("HF_HUB_DISABLE_IMPLICIT_TOKEN")); }

std::optional<std::string> hub_token() {
  if (hub_token_is_withheld()) return std::nullopt;
  std::string token = setting("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN").value_or("");
  const Path saved = path_in(environment("HF_TOKEN_PATH"), hub_home() / "token");
  if (token.empty() && exists(saved)) token = read_text_file(saved);
  std::erase_if(token, [](unsigned char letter) { return std::isspace(letter) != 0; });
  return token.empty() ? std::nullopt : std::optional(token);
}

}  // namespace zerotrain
