#include "runtime/answering/generating_model.h"

namespace zerotrain {

GeneratingModel::GeneratingModel(const RunConfig& config, Job& job, Observer& observer)
    : observer_(observer),
      builder_(config, job, observer),
      placement_(builder_.place(Purpose::kInference)),
      prompter_(placement_, decide_generation(config, placement_.stored.files, observer)),
      data_(config, placement_.stored, builder_.host_cores(), job) {
  if (placement_.position.sequence.size > 1)
    observer.note("sequence_parallel_size has no effect on generation");
}

void GeneratingModel::prepare(const GenerationWork& work, bool streams_text) {
  generator_.reset();
  GenerationBounds bounds;
  if (engine_) {
    bounds = builder_.plan_generation(placement_, work, *engine_);
  } else {
    const RunPlan plan = builder_.plan(placement_, Work::on(work));
    engine_ = builder_.start(plan);
    placement_.memory = plan.placement.memory;
    bounds = plan.generation.value();
  }
  builder_.job().enter("during inference");
  GeneratorOptions options = prompter_.generator_options();
  options.position = placement_.pipeline_position();
  options.blocks = {0, std::ssize(engine_->model())};
  options.bounds = bounds;
  if (streams_text) options.on_text = std::bind_front(&Observer::text_generated, &observer_);
  generator_.emplace(*engine_, placement_.stored.architecture, std::move(options));
}

void GeneratingModel::answer(const RequestSource& source, const AnswerSink& sink) {
  answer_in_order(generator_.value(), builder_.job(), source, sink);
}

std::vector<GeneratedAnswer> GeneratingModel::answer(const Request& request) {
  if (request.limit < prompter_.settings().new_tokens(request.is_chat)) {
    observer_.note(formatted("this model's {} positions allow only {}",
                             placement_.stored.architecture.max_positions,
                             counted(request.limit, "new token")));
  }
  prompter_.warn_if_past_context(std::ssize(request.prompt), observer_);
  std::optional<Request> waiting = request;
  std::vector<GeneratedAnswer> all;
  answer([&] { return std::exchange(waiting, {}); },
         [&](std::vector<GeneratedAnswer> answers) { all = std::move(answers); });
  return all;
}

}  // namespace zerotrain
