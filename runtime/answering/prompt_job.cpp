#include "runtime/answering/prompt_job.h"

#include "comm/job/progress_log.h"
#include "core/checksum.h"
#include "data/encoding/tokenize.h"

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

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GenerationWork, answers, prompt_tokens, new_tokens,
                                   longest_prompt, longest)

PromptJob::PromptJob(const RunConfig& config, GeneratingModel& model, Job& job, Observer& observer,
                     const std::function<void(const EncodedPrompt&)>& check)
    : model_(model), observer_(observer), work_(model.empty_work()) {
  bool has_chats = false;
  int64_t shortened = 0;
  const auto count = [&](const EncodedPrompt& prompt, const std::string& place) {
    if (check) check(prompt);
    const int64_t limit = model.request_for(prompt.ids, prompt.is_chat).limit;
    if (std::ssize(prompt.ids) + limit > work_.longest) place_of_longest_ = place;
    work_.add(std::ssize(prompt.ids), limit, model.settings().answers);
    has_chats |= prompt.is_chat;
    shortened += limit < model.settings().new_tokens(prompt.is_chat) ? 1 : 0;
  };
  if (job.rank() == 0) {
    DataOptions options = model.data().options;
    options.prompts = true;
    options.pairs = false;
    ProgressLog advancing(observer, job);
    file_.emplace(files_of(model.data().find(config.data, Use::kHeldOut, job, observer)), options,
                  PromptOptions{*config.chat, config.system.if_given()}, count, advancing);
  }
  const Json counted_by_first = exchange_json(job, {work_, has_chats, place_of_longest_})[0];
  counted_by_first[0].get_to(work_);
  prompts_ = work_.answers / model.settings().answers;
  place_of_longest_ = counted_by_first[2];
  if (counted_by_first[1] == true) model.begin_dialogue();
  if (shortened > 0) {
    observer.note(formatted("this model's {} positions allow fewer new tokens after {}",
                            model.placement().stored.architecture.max_positions,
                            counted(shortened, "prompt")));
  }
}

Json PromptJob::identity() const {
  const Placement& placement = model_.placement();
  const auto& [sampling, max_new_tokens, stop_texts, answers] = model_.settings();
  return {{"the prompts", file_.value().fingerprint()},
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
    throw CapacityError("{}\nThe longest prompt is {}. With its new tokens it needs a cache of {}.",
                        error.what(), place_of_longest_, counted(work_.longest, "token"));
  }
  if (!file_) return model_.answer(nullptr, [](const std::vector<GeneratedAnswer>& /*answers*/) {});

  PromptFile::Reader to_ask(*file_);
  PromptFile::Reader answered(*file_);
  for (int64_t i = 0; i < skipped; ++i) {
    to_ask.next();
    answered.next();
  }
  int64_t asked = skipped;
  observer_.prompts_answered(skipped, prompts_);
  model_.answer(
      [&]() -> std::optional<Request> {
        if (asked == prompts_) return std::nullopt;
        EncodedPrompt prompt = to_ask.next();
        Request request = model_.request_for(std::move(prompt.ids), prompt.is_chat);
        request.number = asked++;
        return request;
      },
      [&](const std::vector<GeneratedAnswer>& answers) {
        sink(answered.next(), answers);
        observer_.prompts_answered(answers.front().request + 1, prompts_);
      });
}

}  // namespace zerotrain
