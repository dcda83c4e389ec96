#include "runtime/answering/prompt_job.h"

#include "core/checksum.h"

namespace zerotrain {
namespace {

// By each tensor's last elements.
std::string fingerprint_of_adapter(const Placement& placement) {
  const std::optional<Adapter>& adapter = placement.stored.adapter;
  Checksum checksum;
  for (const TensorSpec& tensor : tensors_of(placement.model)) {
    if (!adapter || adapter->store.find(tensor.name) == nullptr) continue;
    const Slice whole = Slice::whole(tensor.name, tensor.shape);
    std::array<float, 16> sample{};
    adapter->store.read(
        whole.subslice({std::max<int64_t>(whole.size() - std::ssize(sample), 0), whole.size()}),
        DType::kFp32, sample.data());
    checksum.add(sample.data(), sizeof sample);
  }
  return checksum.hex();
}

}  // namespace

PromptJob::PromptJob(const RunConfig& config, GeneratingModel& model, Job& job, Observer& observer,
                     const std::function<void(const EncodedPrompt&)>& check)
    : model_(model),
      observer_(observer),
      is_first_rank_(job.rank() == 0),
      work_(model.prompter().empty_work()) {
  DataSource& data = model.data();
  data.take_prompts([&](const EncodedPrompt& prompt) {
    if (check) check(prompt);
    model.prompter().request_for(prompt.ids, prompt.is_chat);
  });
  data.options.max_length = INT32_MAX;
  prompts_ = data.open(config.data, Use::kHeldOut, job, observer);
  data.options.prompts.reset();
  if (config.chat_template.is_imposed() && !prompts_.provenance().has_chats)
    config.chat_template.reject("none of the prompts is a chat. Add --chat to make them so");
  model.prompter().add_prompts(work_, prompts_, data.options.for_chat_template(), observer);
}

Json PromptJob::identity() const {
  const Placement& placement = model_.placement();
  const auto& [sampling, max_new_tokens, stop_texts, answers] = model_.prompter().settings();
  return {{"the prompts", prompts_.fingerprint()},
          {"the model", placement.stored.base_fingerprint},
          {"the adapter", fingerprint_of_adapter(placement)},
          {"--quantize-base", placement.memory.tuning.quantize},
          {"--max-new-tokens", max_new_tokens.value_or(0)},
          {"--num-generations", answers},
          {"--stop", Checksum().add(join(stop_texts, std::string(1, '\0'))).hex()},
          {"--repetition-penalty", sampling.repetition_penalty},
          {"--temperature", sampling.temperature},
          {"--top-k", sampling.top_k},
          {"--top-p", sampling.top_p},
          {"--min-p", sampling.min_p},
          {"--seed", sampling.seed}};
}

void PromptJob::run(int64_t skipped, const Sink& sink) {
  try {
    model_.prepare(work_, /*streams_text=*/false);
  } catch (const CapacityError& error) {
    const LongRecord& longest = prompts_.provenance().longest.front();
    throw CapacityError(
        "{}\nThe longest prompt is {}, line {}. With its new tokens it needs a cache of {}.",
        error.what(), longest.file, longest.line, counted(work_.longest, "token"));
  }
  if (!is_first_rank_)
    return model_.answer(nullptr, [](const std::vector<GeneratedAnswer>& /*answers*/) {});

  int64_t asked = skipped;
  observer_.prompts_answered(skipped, prompts());
  model_.answer(
      [&]() -> std::optional<Request> {
        if (asked == prompts()) return std::nullopt;
        EncodedPrompt prompt = prompt_at(prompts_, asked);
        Request request = model_.prompter().request_for(std::move(prompt.ids), prompt.is_chat);
        request.number = asked++;
        return request;
      },
      [&](const std::vector<GeneratedAnswer>& answers) {
        sink(prompt_at(prompts_, answers.front().request), answers);
        prompts_.release_pages();
        observer_.prompts_answered(answers.front().request + 1, prompts());
      });
}

}  // namespace zerotrain
