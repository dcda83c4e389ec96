#include <condition_variable>
#include <thread>

#include "runtime/answering/generating_model.h"
#include "runtime/commands/commands.h"

namespace zerotrain {
namespace {

// Reports progress while it waits, since the user may think for longer than the other ranks'
// timeout.
std::optional<std::string> read_message_with_keep_alive(const Conversant& user, const Job& job) {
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
      job.rank() == 0 ? read_message_with_keep_alive(user, job) : std::nullopt;
  const std::string marked = job.exchange(own ? '>' + *own : "").front();
  return marked.empty() ? std::nullopt : std::optional(marked.substr(1));
}

// How many of the prompt's tokens the next turn's prompt will start with. A template may write the
// end of a prompt differently once an answer follows it.
int64_t lasting_tokens(Dialogue dialogue, const TokenIds& prompt) {
  try {
    dialogue.add_answer("Yes.");
    const TokenIds next = dialogue.ask("Sure?");
    return std::min<int64_t>(std::ranges::mismatch(prompt, next).in1 - prompt.begin(),
                             std::ssize(prompt) - 1);
  } catch (const InputError&) {
    return 0;  // a template need not take a second turn
  }
}

// Room for a conversation to grow to twice its length, so that the cache seldom has to start anew.
// The second sequence is what stays in the cache between turns.
GenerationWork work_for_turns(const GeneratingModel& model, const Request& request) {
  GenerationWork work = model.prompter().empty_work();
  work.add(std::ssize(request.prompt), request.limit,
           int64_t{2} * model.placement().pipeline_position().replicas.size);
  work.prompt_tokens = std::max(work.prompt_tokens, work.new_tokens);
  return work;
}

}  // namespace

void chat(const RunConfig& config, const Conversant& user, Job& job, Observer& observer) {
  GeneratingModel model(config, job, observer);
  Dialogue dialogue = model.begin_dialogue();
  const auto prepare_for = [&](const Request& request) {
    model.prepare(work_for_turns(model, request), /*streams_text=*/true);
  };
  prepare_for(model.prompter().request_for(Dialogue(dialogue).ask("Ready?"), /*is_chat=*/true));
  for (int64_t turn = 0; const std::optional<std::string> message = next_message(user, job);
       ++turn) {
    Request request = model.prompter().request_for(dialogue.ask(*message), /*is_chat=*/true);
    request.number = turn;
    request.answers = 1;
    request.kept_tokens = lasting_tokens(dialogue, request.prompt);
    if (std::ssize(request.prompt) + request.limit > model.cache_tokens()) prepare_for(request);
    const GeneratedAnswer answer = model.answer(request).front();
    dialogue.add_answer(answer.text);
    if (job.rank() == 0) user.answered(answer.text);
    if (!answer.ended)
      observer.note(formatted("the answer was cut off after {}; see --max-new-tokens",
                              counted(std::ssize(answer.ids), "token")));
  }
}

}  // namespace zerotrain
