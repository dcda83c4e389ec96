#include "text/tokenizer/description.h"

#include "text/tokenizer/bpe.h"

namespace zerotrain {
namespace {

constexpr const char* kListedTokens = "added_tokens_decoder";

// As in transformers, a token that the description lacks gets the next free id, and one that it has
// keeps its id and takes these options.
void add_tokens(Json& description, const std::vector<Json>& tokens) {
  if (tokens.empty()) return;
  const Json& vocabulary = description.at("model").at("vocab");
  int64_t next_id = size_of_tokenizer(description);
  std::map<std::string, Json> added;
  for (const Json& token : description["added_tokens"]) added[token.at("content")] = token;
  for (Json token : tokens) {
    const std::string content = token.at("content");
    token["id"] = added.contains(content)        ? added[content]["id"]
                  : vocabulary.contains(content) ? vocabulary[content]
                                                 : Json(next_id++);
    added[content] = token;
  }
  Json& list = description["added_tokens"] = Json::array();
  for (const auto& [content, token] : added) list.push_back(token);
  std::stable_sort(list.begin(), list.end(),
                   [](const Json& a, const Json& b) { return a["id"] < b["id"]; });
}

Json with_usual_options(Json token) {
  for (const char* option : {"single_word", "lstrip", "rstrip", "normalized", "special"})
    token.emplace(option, false);
  return token;
}

// Returns the tokens that the settings list, in the order of their ids, and then the new tokens.
std::vector<Json> further_tokens(const CompanionFiles& files) {
  std::map<int, Json> listed;
  const Json decoder = files.tokenizer_settings().value(kListedTokens, Json());
  for (const auto& [id, token] : decoder.items()) listed[parse_count(id).value_or(0)] = token;
  std::vector<Json> tokens;
  tokens.reserve(listed.size() + files.new_tokens.size());
  for (const auto& [id, token] : listed) tokens.push_back(with_usual_options(token));
  for (const std::string& text : files.new_tokens)
    tokens.push_back(with_usual_options({{"content", text}, {"special", true}}));
  return tokens;
}

}  // namespace

Json describe_tokenizer(const CompanionFiles& files) {
  const std::optional<Path> file = files.find(kTokenizerFile);
  if (!file) {
    throw InputError(
        "text needs a tokenizer, and {} has no tokenizer.json. Add one (transformers' "
        "save_pretrained writes it), or give records with \"input_ids\"",
        files.folder().string());
  }
  Json description = read_json_object(*file);
  reading_json(files.folder(), [&] { add_tokens(description, further_tokens(files)); });
  return description;
}

int64_t size_of_tokenizer(const Json& description) {
  return reading_json(kTokenizerFile, [&] {
    int64_t size = std::ssize(description.at("model").at("vocab"));
    for (const Json& token : description.value("added_tokens", Json()))
      size = std::max(size, int64_t{token_id(token.at("id"))} + 1);
    return size;
  });
}

std::map<int64_t, std::string> tokens_of(const Json& description) {
  return reading_json(kTokenizerFile, [&] {
    std::map<int64_t, std::string> tokens;
    const Json& vocabulary = description.at("model").at("vocab");
    for (const auto& [text, id] : vocabulary.items()) {
      if (id.is_number()) tokens[id] = text;
    }
    for (const Json& token : description.value("added_tokens", Json()))
      tokens[token.at("id")] = token.at("content");
    return tokens;
  });
}

std::map<std::string, std::string> files_with_new_tokens(const CompanionFiles& files) {
  std::map<std::string, std::string> contents;
  const auto change = [&](const char* name, const auto& edit) {
    Json settings = contents.contains(name) ? Json::parse(contents[name])
                    : files.find(name)      ? read_json_object(files.find(name).value())
                                            : Json::object();
    edit(settings);
    contents[name] = settings.dump(2) + '\n';
  };
  const auto state_eos = [&](Json& settings) { settings["eos_token"] = files.eos_token; };
  if (!files.eos_token.empty()) {
    change(kTokenizerConfig, state_eos);
    if (files.find(kSpecialTokens)) change(kSpecialTokens, state_eos);
  }
  if (files.new_tokens.empty()) return contents;
  const Json description = describe_tokenizer(files);
  contents[kTokenizerFile] = description.dump() + '\n';
  // llama.cpp's converter reads tokenizer.model and this list, in place of tokenizer.json.
  const Json merged = files.tokenizer_settings();
  if (!merged.contains(kListedTokens) && !files.find("tokenizer.model")) return contents;
  change(kTokenizerConfig, [&](Json& settings) {
    // Once there is a list, transformers no longer reads special_tokens_map.json.
    if (!merged.contains(kListedTokens)) settings.update(merged);
    for (Json token : description["added_tokens"]) {
      const std::string id = token["id"].dump();
      token.erase("id");
      settings[kListedTokens][id] = token;
    }
  });
  return contents;
}

}  // namespace zerotrain
