#include "data/chat_template.h"

#include "data/jinja/strings.h"
#include "data/template_files.h"
#include "data/unicode.h"
#include "models/token_batch.h"

namespace zerotrain {
namespace {

constexpr const char* kChatMl =
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

// By name. As in transformers, files take the place of all that tokenizer_config.json has.
std::map<std::string, std::string> templates_in(const Path& folder, const Json& config) {
  std::map<std::string, std::string> templates;
  for (const auto& [name, file] :
       {std::pair("default", kChatTemplateFile), {"tool_use", kToolsTemplateFile}}) {
    if (exists(folder / file)) templates[name] = read_text_file(folder / file);
  }
  if (!templates.empty()) return templates;

  const Json given = config.value("chat_template", Json());
  reading_json(folder / "tokenizer_config.json", [&] {
    for (const Json& entry : given)
      templates[entry.is_string() ? Json("default") : entry.at("name")] =
          entry.is_string() ? entry : entry.at("template");
  });
  return templates;
}

template <class Items>
int64_t common_prefix(const Items& a, const Items& b) {
  return std::ranges::mismatch(a, b).in1 - a.begin();
}

// The special token from `from` on that follows `turn_text` with nothing but white space between.
std::optional<int64_t> closing_token(const TokenIds& tokens, int64_t from,
                                     std::string_view turn_text, const Tokenizer& tokenizer) {
  int64_t at = from;
  while (at < std::ssize(tokens) && !tokenizer.is_added(tokens[at])) ++at;
  const std::string between = tokenizer.decode(std::span(tokens).subspan(from, at - from));
  const bool follows = at < std::ssize(tokens) &&
                       jinja::strip_right(turn_text).ends_with(jinja::strip_right(between));
  return follows ? std::optional(at) : std::nullopt;
}

}  // namespace

std::string read_chat_template(const std::string& name_or_file) {
  if (lowercase(name_or_file) == "chatml") return kChatMl;
  std::error_code ignored;
  if (!exists(Path(name_or_file), ignored))
    throw InputError("--chat-template is {}; give chatml, or a file that holds a Jinja template",
                     excerpt(name_or_file));
  return read_text_file(name_or_file);
}

ChatTemplate::ChatTemplate(const Path& model_folder, const std::optional<std::string>& source,
                           std::time_t now)
    : origin_(source ? "--chat-template"
                     : formatted("the chat template of {}", model_folder.string())),
      now_(now) {
  Json config = Json::object();
  for (const char* name : {"special_tokens_map.json", "tokenizer_config.json"}) {
    if (exists(model_folder / name)) config.update(read_json_object(model_folder / name));
  }
  for (const auto& [key, token] : config.items()) {
    const Json& text = token.contains("content") ? token["content"] : token;
    if (key.ends_with("_token") && text.is_string())
      special_tokens_.emplace_back(key, text.get<std::string>());
  }

  const auto templates = source ? std::map<std::string, std::string>{{"default", *source}}
                                : templates_in(model_folder, config);
  if (!templates.contains("default")) {
    throw InputError(
        "chats need a chat template, and {} has none. Add --chat-template chatml, or name a file "
        "that holds one",
        model_folder.string());
  }
  for (const auto& [name, text] : templates)
    reads_clock_ |= text.find("strftime_now") != std::string::npos;
  try {
    if (first_invalid_utf8(templates.at("default"))) throw InputError("which is not UTF-8 text");
    plain_.emplace(templates.at("default"));
    if (templates.contains("tool_use")) with_tools_.emplace(templates.at("tool_use"));
  } catch (const InputError& error) {
    throw InputError("{}, {}", origin_, error.what());
  }
}

std::string ChatTemplate::render(const Conversation& chat, bool add_generation_prompt) const {
  jinja::List messages;
  for (const Turn& turn : chat.turns) messages.push_back(turn.message);
  jinja::Entries variables = {{"messages", std::move(messages)},
                              {"tools", chat.tools},
                              {"documents", nullptr},
                              {"add_generation_prompt", add_generation_prompt}};
  variables.insert(variables.end(), special_tokens_.begin(), special_tokens_.end());
  try {
    return (with_tools_ && !chat.tools.is_none() ? with_tools_ : plain_)->render(variables, now_);
  } catch (const InputError& error) {
    throw InputError("{}, {}", origin_, error.what());
  }
}

// A turn is what changes when another takes its place. So no marker is needed, nothing is searched
// for, and a template may write the last turn differently from the others.
Range ChatTemplate::bytes_of_turn(const Conversation& chat, size_t turn,
                                  std::string_view text) const {
  Conversation other = chat;
  other.turns[turn].message = jinja::Entries{{"role", "assistant"}, {"content", "\x01"}};
  const std::string changed = render(other);
  const int64_t begin = common_prefix(text, std::string_view(changed));
  const std::string_view rest = text.substr(begin);
  const std::string_view changed_rest = std::string_view(changed).substr(begin);
  Range bytes{begin, std::ssize(text) - (std::mismatch(rest.rbegin(), rest.rend(),
                                                       changed_rest.rbegin(), changed_rest.rend())
                                             .first -
                                         rest.rbegin())};
  if (text == changed)
    throw InputError("{} leaves out the assistant's turn, so there is nothing to train on",
                     origin_);

  // The model must also write what the template puts between its prompt and the content.
  other.turns.resize(turn);
  try {
    const std::string prompt = render(other, /*add_generation_prompt=*/true);
    if (text.starts_with(prompt) && prompt != render(other))
      return {std::min(bytes.begin, std::ssize(prompt)), bytes.end};
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): it takes no chat that ends there
  }
  // With no such prompt, that is a space at most.
  if (text.substr(0, bytes.begin).ends_with(' ')) --bytes.begin;
  return bytes;
}

EncodedChat ChatTemplate::encode(const Conversation& chat, const Tokenizer& tokenizer) const {
  const std::string text = render(chat);
  EncodedChat encoded{tokenizer.encode(text, /*add_special_tokens=*/false)};
  const TokenIds& tokens = encoded.tokens;
  encoded.labels.assign(tokens.size(), kIgnoredLabel);
  for (size_t turn = 0; turn < chat.turns.size(); ++turn) {
    if (!chat.turns[turn].trained) continue;
    const Range bytes = bytes_of_turn(chat, turn, text);
    const auto up_to = [&](int64_t end) {
      return std::string_view(text).substr(0, character_start(text, end));
    };
    // A token that reaches into the turn belongs to it.
    const int64_t first = common_prefix(tokens, tokenizer.encode(up_to(bytes.begin), false));
    const TokenIds through_turn = tokenizer.encode(up_to(bytes.end), false);
    int64_t end = common_prefix(tokens, through_turn);
    const std::optional<int64_t> closing = closing_token(tokens, end, up_to(bytes.end), tokenizer);
    end = closing ? *closing + 1
                  : std::min(end + (end < std::ssize(through_turn) ? 1 : 0), std::ssize(tokens));
    for (int64_t i = first; i < end; ++i) encoded.labels[i] = tokens[i];
    if (closing && turn + 1 == chat.turns.size()) encoded.end_of_turn = tokens[*closing];
  }
  return encoded;
}

}  // namespace zerotrain
