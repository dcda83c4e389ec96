#include "core/regex.h"
#include "runtime/answering/answer_file.h"
#include "runtime/answering/prompt_job.h"
#include "runtime/commands/commands.h"
#include "text/unicode.h"

namespace zerotrain {
namespace {

Json describe_answer(const GeneratedAnswer& answer) {
  return {{"text", answer.text},
          {"token_ids", answer.ids},
          {"logprobs", answer.logprobs},
          {"ended", answer.ended}};
}

Json continue_prompt(const RunConfig& config, Job& job, Observer& observer) {
  // A run's config.json names its data and its output, which mean nothing here.
  for (const AnySetting* setting : std::array<const AnySetting*, 4>{
           &config.data, &config.output, &config.columns, &config.skip_bad_records}) {
    if (setting->is_imposed())
      setting->reject("it is for a file of prompts. Give it or --prompt, not both");
  }
  if (first_invalid_utf8(*config.prompt)) throw InputError("--prompt is not UTF-8 text");
  const bool is_chat = *config.chat;
  if (!is_chat) config.system.refuse("it needs --chat");
  if (!is_chat && config.chat_template.is_imposed()) config.chat_template.reject("it needs --chat");
  GeneratingModel model(config, job, observer);
  const Request request = model.prompter().request_for(
      is_chat
          ? model.begin_dialogue().ask(*config.prompt)
          : model.prompter().tokenizer().encode_part(*config.prompt, /*first=*/true, /*last=*/true),
      is_chat);
  GenerationWork work = model.prompter().empty_work();
  work.add(std::ssize(request.prompt), request.limit, request.answers);
  model.prepare(work, /*streams_text=*/request.answers == 1);

  const std::vector<GeneratedAnswer> answers = model.answer(request);
  Json result = describe_answer(answers.front());
  for (size_t i = 0; answers.size() > 1 && i < answers.size(); ++i)
    result["answers"].push_back(describe_answer(answers[i]));
  result.update(
      {{"prompt_token_ids", request.prompt}, {"peak_memory_bytes", model.peak_memory_bytes()}});
  return result;
}

Json answer_data(const RunConfig& config, Job& job, Observer& observer) {
  if (!config.output.given())
    throw InputError(
        "--data needs --output, the file for the answers, as in --output answers.jsonl");
  if (is_ascii_match(Path(*config.output).extension().string(),
                     R"(\.(csv|tsv|parquet|arrow|gz|zst))") ||
      *config.output == "-")
    config.output.reject("the answers go to a file of JSON Lines. Name one, such as answers.jsonl");
  GeneratingModel model(config, job, observer);
  PromptJob prompts(config, model, job, observer);
  std::optional<AnswerFile> file;
  if (job.rank() == 0) {
    file.emplace(
        AnswerFile::Options{*config.output, *config.overwrite, prompts.identity(),
                            model.prompter().settings().answers, model.prompter().has_tokenizer()},
        model.placement().inputs(), observer);
  }
  const int64_t skipped =
      exchange_json(job, file ? std::min(file->prompts_done(), prompts.prompts()) : 0)[0];
  int64_t tokens = 0;
  int64_t cut_off = 0;
  prompts.run(skipped,
              [&](const EncodedPrompt& prompt, const std::vector<GeneratedAnswer>& answers) {
                file->add(prompt.columns, answers);
                for (const GeneratedAnswer& answer : answers) {
                  tokens += std::ssize(answer.ids);
                  cut_off += answer.ended ? 0 : 1;
                }
              });
  if (file) file->finish();
  const Json result = {
      {"output", *config.output},
      {"prompts", prompts.prompts()},
      {"answers", (prompts.prompts() - skipped) * model.prompter().settings().answers},
      {"tokens", tokens},
      {"cut_off", cut_off}};
  Json of_first = exchange_json(job, result)[0];
  of_first["peak_memory_bytes"] = std::ranges::max(exchange_json(job, model.peak_memory_bytes()));
  return of_first;
}

}  // namespace

Json generate(const RunConfig& config, Job& job, Observer& observer) {
  if (config.prompt.given()) return continue_prompt(config, job, observer);
  if (!config.data.given()) throw InputError("--prompt or --data is required");
  return answer_data(config, job, observer);
}

}  // namespace zerotrain
