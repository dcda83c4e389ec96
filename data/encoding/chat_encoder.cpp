#include "data/encoding/chat_encoder.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>
#include <vector>

#include "core/json.h"
#include "data/encoding/sample_text.h"
#include "text/chat/kept_history.h"
#include "text/chat/turn_text.h"
#include "text/jinja/printing.h"

namespace zerotrain {
namespace {

// This many answers of a chat are always rendered with their whole history.
constexpr size_t kFewAnswers = 8;

// Groups a chat's answers into samples.
class ChatSampleBuilder {
 public:
  ChatSampleBuilder(const ChatWriter& writer, std::optional<int32_t> eos)
      : writer_(writer), eos_(eos) {}

  // Throws InputError, and `turn()` then gives the turn at fault. Returns false if a spot check
  // shows that the answers which were looked up in the whole chat's rendering cannot be trusted.
  bool run(bool may_find_in_whole) {
    std::vector<size_t> answers;
    for (size_t i = 0; i < writer_.turns().size(); ++i) {
      if (writer_.turns()[i].is_assistant()) answers.push_back(i);
    }
    while (!answers.empty() && !writer_.turns()[answers.back()].trained) answers.pop_back();
    if (may_find_in_whole && answers.size() > kFewAnswers) render_whole();
    for (size_t i = 0; i < answers.size(); ++i) {
      turn_ = answers[i];
      // With doubling gaps, all spot checks together cost about as much as the last two.
      const bool is_spot_check = std::has_single_bit(i) || i + 1 == answers.size();
      if (!add_turn(i >= kFewAnswers && in_step_, is_spot_check)) return false;
    }
    add_rest_of_chat();
    return true;
  }

  size_t turn() const { return turn_; }
  std::string whole_text() const {
    return writer_.render(writer_.first_turns(writer_.turns().size()), false).text;
  }
  const std::vector<SampleText>& samples() const { return samples_; }
  // The encoded record, without its sequences.
  const EncodedRecord& findings() const { return findings_; }
  const std::string& first_prompt() const { return first_prompt_; }

 private:
  void render_whole() {
    try {
      kept_.emplace(writer_);
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the turn at fault will say why
    }
  }

  bool add_turn(bool may_find, bool is_spot_check) {
    const Turn& turn = writer_.turns()[turn_];
    const std::optional<KeptHistory::Place> found = may_find ? kept_->find(turn_) : std::nullopt;
    if (found && !is_spot_check) {
      if (turn.trained) add(kept_->text().substr(0, found->prompt_size), found->answer, true);
      return true;
    }
    std::optional<Exchange> exchange = written_exchange();
    in_step_ = kept_ && exchange && kept_->has(*exchange);
    if (found && !(in_step_ && found->prompt_size == exchange->prompt.size() &&
                   found->answer.text == exchange->answer.text))
      return false;
    if (turn.trained) {
      add(exchange->prompt, exchange->answer, in_step_);
      last_rendering_ = std::move(exchange->rendering.text);
    }
    return true;
  }

  // A template may refuse a chat that ends with an untrained turn, which is not an error.
  std::optional<Exchange> written_exchange() const {
    try {
      return writer_.exchange(writer_.first_turns(turn_ + 1));
    } catch (const LostInTemplate&) {
      throw;
    } catch (const InputError&) {
      if (writer_.turns()[turn_].trained) throw;
      return std::nullopt;
    }
  }

  void add(std::string_view prompt, const Answer& answer, bool is_in_whole) {
    const bool both_in_whole = std::exchange(sample_is_in_whole_, is_in_whole) && is_in_whole;
    if (samples_.empty()) first_prompt_ = prompt;
    if (samples_.empty() || !samples_.back().can_add_after(prompt.size()) ||
        !(both_in_whole || prompt.starts_with(samples_.back().text())))
      samples_.emplace_back();
    samples_.back().add(prompt, answer);

    const bool calls_a_tool = !writer_.turns()[turn_].tool_calls.empty();
    (calls_a_tool ? findings_.end_of_tool_call : findings_.end_of_turn) =
        answer.end_token ? answer.end_token : eos_;
    findings_.eos_appended |= !answer.end_token && eos_;
  }

  // Where possible, the last sample extends to the end of the chat, as transformers renders it.
  void add_rest_of_chat() {
    const size_t turns = writer_.turns().size();
    if (samples_.empty() || turn_ + 1 < turns)
      last_rendering_ = writer_.render(writer_.first_turns(turns), false).text;
    if (samples_.empty()) samples_.emplace_back();
    if (last_rendering_.starts_with(samples_.back().text()))
      samples_.back().extend_to(last_rendering_);
  }

  const ChatWriter& writer_;
  std::optional<int32_t> eos_;
  std::optional<KeptHistory> kept_;
  size_t turn_ = 0;
  bool in_step_ = false;  // the whole chat's rendering starts with the latest exchange
  bool sample_is_in_whole_ = false;
  std::vector<SampleText> samples_;
  EncodedRecord findings_;
  std::string first_prompt_;
  std::string last_rendering_;
};

// The error to report when no message format works: that of the format which got furthest.
class Refusal {
 public:
  std::optional<size_t> turn() const {
    return cause_.empty() ? std::nullopt : std::optional(progress_.first);
  }

  void consider(const InputError& error, size_t turn) {
    const std::pair progress(turn, dynamic_cast<const LostInTemplate*>(&error) != nullptr);
    if (!cause_.empty() && progress <= progress_) return;
    progress_ = progress;
    cause_ = error.what();
  }

  [[noreturn]] void raise() const {
    if (progress_.second) throw InputError("{}", cause_);
    throw InputError(
        "{} (at turn {}). Change the record, or use another --chat-template, such as chatml",
        cause_, progress_.first + 1);
  }

 private:
  std::pair<size_t, bool> progress_;  // the turn, and whether the template ran to its end
  std::string cause_;
};

// The prompt must list every tool, or the model would learn to call tools that it was not offered.
void check_lists_tools(std::string_view prompt, const jinja::List& tools,
                       const ChatTemplate& chat_template) {
  for (const jinja::Value& tool : tools) {
    const jinja::Value function = tool.find("function").defined() ? tool.find("function") : tool;
    const std::string name = jinja::to_text(function.find("name"));
    if (prompt.empty() || find_words(prompt, name)) continue;
    throw LostInTemplate(
        "{} does not list the tool {}. Use --chat-template chatml, or a template that does, or "
        "leave the list out with --columns tools=",
        chat_template.origin(), excerpt(name));
  }
}

// Builds the samples in the first message format that loses nothing, and returns `use(builder)`.
auto with_samples(const Conversation& chat, const ChatTemplate& chat_template,
                  const Tokenizer& tokenizer, std::optional<int32_t> eos, const auto& use) {
  Refusal refusal;
  for (const MessageFormat& message_format : message_formats_of(chat, chat_template)) {
    const ChatWriter writer(chat, message_format, chat_template, tokenizer);
    std::optional<ChatSampleBuilder> builder;
    try {
      // Most message formats fail at the same turn as an earlier one, so that turn is tried first.
      if (const std::optional<size_t> turn = refusal.turn(); turn && chat.turns[*turn].trained)
        writer.exchange(writer.first_turns(*turn + 1));
      if (!builder.emplace(writer, eos).run(/*may_find_in_whole=*/true))
        builder.emplace(writer, eos).run(/*may_find_in_whole=*/false);
      check_lists_tools(builder->first_prompt(), chat.tools, chat_template);
    } catch (const InputError& error) {
      refusal.consider(error, builder ? builder->turn() : refusal.turn().value());
      continue;
    }
    return use(*builder);
  }
  refusal.raise();
}

}  // namespace

EncodedRecord encode_chat(const Conversation& chat, const ChatTemplate& chat_template,
                          const Tokenizer& tokenizer, std::optional<int32_t> eos) {
  return with_samples(chat, chat_template, tokenizer, eos, [&](const ChatSampleBuilder& builder) {
    EncodedRecord encoded = builder.findings();
    for (const SampleText& sample : builder.samples())
      encoded.sequences.push_back(sample.tokenize(tokenizer, eos));
    encoded.dated = chat_template.mentions("strftime_now");
    return encoded;
  });
}

EncodedRecord encode_whole_chat(const Conversation& chat, const ChatTemplate& chat_template,
                                const Tokenizer& tokenizer, std::optional<int32_t> eos) {
  return with_samples(chat, chat_template, tokenizer, eos, [&](const ChatSampleBuilder& builder) {
    EncodedRecord encoded = builder.findings();
    TokenIds tokens = tokenizer.encode(builder.whole_text(), /*add_special_tokens=*/false);
    if (encoded.eos_appended && eos) tokens.push_back(*eos);
    encoded.sequences = {{tokens, tokens}};
    encoded.dated = chat_template.mentions("strftime_now");
    return encoded;
  });
}

TokenIds encode_chat_prompt(Conversation chat, const ChatTemplate& chat_template,
                            const Tokenizer& tokenizer) {
  for (Turn& turn : chat.turns) turn.trained = false;
  chat.turns.push_back({.role = "assistant", .content = "Yes.", .trained = true});
  return with_samples(chat, chat_template, tokenizer, {}, [&](const ChatSampleBuilder& builder) {
    return tokenizer.encode(builder.first_prompt(), /*add_special_tokens=*/false);
  });
}

std::optional<int32_t> end_of_answers(const ChatTemplate& chat_template,
                                      const Tokenizer& tokenizer) {
  const jinja::Value any = jinja::Value::from_json(
      R"({"messages": [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes."}]})");
  return encode_chat(conversation_in(any).value(), chat_template, tokenizer, tokenizer.eos_id())
      .end_of_turn;
}

}  // namespace zerotrain
