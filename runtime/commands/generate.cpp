#include <condition_variable>
#include <thread>

#include "core/regex.h"
#include "data/chat/dialogue.h"
#include "data/unicode.h"
#include "runtime/commands/commands.h"
#include "runtime/run/data_source.h"
#include "runtime/run/generator.h"

namespace zerotrain {
namespace {

constexpr int64_t kUsualContinuation = 128;
constexpr int64_t kUsualAnswer = 2048;

// The tag that the template puts after an answer, such as <|im_end|>, which a tokenizer that lacks
// it spells out. Empty if there is none.
std::string tag_after_answers(Dialogue dialogue, const Tokenizer& tokenizer) {
  try {
    dialogue.ask("Ready?");
    dialogue.add_answer("Yes.");
    const std::string chat = tokenizer.decode(dialogue.ask("Sure?"));
    const auto tag = Regex(R"((?<=Yes\.)<[^<>\s]+>)", "").find_nonempty(chat);
    return tag ? chat.substr(tag->begin, tag->size()) : "";
  } catch (const InputError&) {
    return "";  // a template need not take a second turn
  }
}

Dialogue begin_dialogue(const RunConfig& config, Generator& generator, Job& job) {
  Dialogue dialogue(DataSource(config, generator.model(), {}, job).options, generator.tokenizer(),
                    config.system.if_given());
  for (const std::optional<int32_t> id : {dialogue.end_of_turn(), generator.tokenizer().eos_id()}) {
    if (id) generator.stop_also_at(*id);
  }
  generator.stop_also_at(tag_after_answers(dialogue, generator.tokenizer()));
  return dialogue;
}

// The user may think for longer than the other ranks would wait.
std::optional<std::string> listen_patiently(const Conversant& user, const Job& job) {
  const std::jthread keeping_alive([&](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock lock(mutex);
    try {
      while (!std::condition_variable_any().wait_for(lock, stop, std::chrono::milliseconds(200),
                                                     [&] { return stop.stop_requested(); }))
        job.advance();
    } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): it will be thrown again
    }
  });
  return user.next_message();
}

std::optional<std::string> next_message(const Conversant& user, Job& job) {
  const std::optional<std::string> own =
      job.rank() == 0 ? listen_patiently(user, job) : std::nullopt;
  const std::string marked = job.exchange(own ? '>' + *own : "").front();
  return marked.empty() ? std::nullopt : std::optional(marked.substr(1));
}

}  // namespace

Json generate(const RunConfig& config, Job& job, Observer& observer) {
  config.prompt.require();
  if (first_invalid_utf8(*config.prompt)) throw InputError("--prompt is not UTF-8 text");
  const bool is_chat = *config.chat;
  if (!is_chat) config.system.refuse("it needs --chat");
  Generator generator(config, job, observer);
  const TokenIds prompt =
      is_chat ? begin_dialogue(config, generator, job).ask(*config.prompt)
              : generator.tokenizer().encode_part(*config.prompt, /*first=*/true, /*last=*/true);
  const auto [ids, text, ended] = generator.continue_from(
      prompt, config.max_new_tokens.value_or(is_chat ? kUsualAnswer : kUsualContinuation));
  return {{"text", text},
          {"token_ids", ids},
          {"prompt_token_ids", prompt},
          {"ended", ended},
          {"peak_memory_bytes", generator.peak_memory_bytes()}};
}

void chat(const RunConfig& config, const Conversant& user, Job& job, Observer& observer) {
  Generator generator(config, job, observer);
  Dialogue dialogue = begin_dialogue(config, generator, job);
  generator.load(std::ssize(Dialogue(dialogue).ask("Ready?")));
  while (const std::optional<std::string> message = next_message(user, job)) {
    const auto [ids, text, ended] = generator.continue_from(
        dialogue.ask(*message), config.max_new_tokens.value_or(kUsualAnswer));
    dialogue.add_answer(text);
    if (job.rank() == 0) user.answered(text);
    if (!ended)
      observer.note(formatted("the answer was cut off after {}; see --max-new-tokens",
                              counted(std::ssize(ids), "token")));
  }
}

}  // namespace zerotrain
