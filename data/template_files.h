// Where transformers keeps a model's chat templates, relative to its folder.
#pragma once

namespace zerotrain {

constexpr const char* kChatTemplateFile = "chat_template.jinja";
constexpr const char* kToolsTemplateFile = "additional_chat_templates/tool_use.jinja";

}  // namespace zerotrain
