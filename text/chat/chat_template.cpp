#include "text/chat/chat_template.h"

#include <map>
#include <utility>

#include "core/json.h"
#include "text/companion_files.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

// An exported model includes this template, so it also accepts the message forms that inference
// servers pass. Tool calls are written as those servers' "hermes" parsers read them.
constexpr const char* kChatMl = R"({%- macro text_of(content) %}
    {%- if content is string %}{{ content }}
    {%- elif content %}{{ content | map(attribute='text') | join }}
    {%- endif %}
{%- endmacro %}
{%- set has_system = messages and messages[0].role == 'system' %}
{%- if tools %}
    {{- '<|im_start|>system\n' }}
    {%- if has_system %}{{ text_of(messages[0].content) + '\n\n' }}{% endif %}
    {{- 'You can call these tools:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- '</tools><|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
    {%- set text = text_of(message.content) %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content | trim + '\n</think>\n\n' }}
    {%- endif %}
    {{- text }}
    {%- for entry in message.tool_calls or [] %}
        {%- set call = entry.function or entry %}
        {%- if text or not loop.first %}{{ '\n' }}{% endif %}
        {{- '<tool_call>\n{"name": ' + call.name | tojson + ', "arguments": ' }}
        {{- call.arguments if call.arguments is string else call.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
)";

// Returns the model's templates by name. As in transformers, template files replace all the
// templates of tokenizer_config.json.
std::map<std::string, std::string> templates_in(const CompanionFiles& files, const Json& config) {
  std::map<std::string, std::string> templates;
  for (const auto& [name, file] :
       {std::pair("default", kChatTemplateFile), {"tool_use", kToolsTemplateFile}}) {
    if (const std::optional<Path> path = files.find(file)) templates[name] = read_text_file(*path);
  }
  if (!templates.empty()) return templates;

  Json given = config.value("chat_template", Json());
  if (const std::optional<Path> path = files.find(kProcessorTemplateFile); path && given.is_null())
    given = read_json_object(*path).value("chat_template", Json());
  reading_json(files.folder() / kTokenizerConfig, [&] {
    for (const Json& entry : given)
      templates[entry.is_string() ? Json("default") : entry.at("name")] =
          entry.is_string() ? entry : entry.at("template");
  });
  return templates;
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

ChatTemplate::ChatTemplate(const ChatTemplateOptions& options)
    : origin_(options.source
                  ? "--chat-template"
                  : formatted("the chat template of {}", options.model_files.folder().string())),
      now_(options.clock),
      variables_{{"tools", nullptr}, {"documents", nullptr}} {
  const Json config = options.model_files.tokenizer_settings();
  for (const auto& [key, token] : config.items()) {
    const Json& text = token.contains("content") ? token["content"] : token;
    if (key.ends_with("_token") && text.is_string())
      variables_.emplace_back(key, text.get<std::string>());
  }
  const jinja::Value given = jinja::Value::from_json(options.variables);
  for (const auto& [key, value] : *given.entries()) jinja::put(variables_, key, value);

  const auto templates = options.source
                             ? std::map<std::string, std::string>{{"default", *options.source}}
                             : templates_in(options.model_files, config);
  if (!templates.contains("default")) {
    throw InputError(
        "chats need a chat template, and {} has none. Add --chat-template chatml, or name a file "
        "that holds one",
        options.model_files.folder().string());
  }
  for (const auto& [name, text] : templates) source_ += text;
  try {
    if (first_invalid_utf8(source_)) throw InputError("which is not UTF-8 text");
    plain_.emplace(templates.at("default"));
    if (templates.contains("tool_use")) with_tools_.emplace(templates.at("tool_use"));
  } catch (const InputError& error) {
    throw InputError("{}, {}", origin_, error.what());
  }
}

jinja::Rendering ChatTemplate::render(const jinja::List& messages, const jinja::Entries& variables,
                                      bool add_generation_prompt) const {
  jinja::Entries all = variables_;
  for (const auto& [key, value] : variables) jinja::put(all, key, value);
  jinja::put(all, "messages", messages);
  jinja::put(all, "add_generation_prompt", add_generation_prompt);
  const bool has_tools = all.front().second.truthy();
  try {
    return (with_tools_ && has_tools ? with_tools_ : plain_)->render(all, messages, now_);
  } catch (const InputError& error) {
    throw InputError("{}, {}", origin_, error.what());
  }
}

}  // namespace zerotrain
