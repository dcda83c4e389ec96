#include "generation/dispatch.h"

namespace zerotrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Request, number, prompt, answers, limit, is_chat, kept_tokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GeneratedAnswer, ids, logprobs, ended, request, index, text)

namespace {

// Every rank keeps these accounts, from what all of them have exchanged.
class Ledger {
 public:
  explicit Ledger(int pipelines) : unanswered_(pipelines) {}

  bool is_settled() const { return open_.empty(); }

  // Returns the new requests of each pipeline. Each has some waiting, so that it never runs dry
  // between two deals, but few, so that all end at about the same time.
  Json deal(const RequestSource& source, int64_t sequences) const {
    std::vector<int64_t> unanswered = unanswered_;
    Json dealt(unanswered.size(), Json::array());
    for (auto least = std::ranges::min_element(unanswered); *least < 2 * sequences;
         least = std::ranges::min_element(unanswered)) {
      const std::optional<Request> request = source();
      if (!request) break;
      *least += request->answers;
      dealt[least - unanswered.begin()].push_back(*request);
    }
    return dealt;
  }

  void note_request(int pipeline, const Request& request) {
    unanswered_[pipeline] += request.answers;
    open_[request.number] = {std::vector<GeneratedAnswer>(request.answers), request.answers};
  }

  void note_answer(int pipeline, GeneratedAnswer answer, const AnswerSink& sink) {
    --unanswered_[pipeline];
    Open& open = open_.at(answer.request);
    --open.missing;
    open.answers[answer.index] = std::move(answer);
    while (!open_.empty() && open_.begin()->second.missing == 0)
      sink(std::move(open_.extract(open_.begin()).mapped().answers));
  }

 private:
  struct Open {
    std::vector<GeneratedAnswer> answers;
    int64_t missing = 0;
  };

  std::vector<int64_t> unanswered_;  // by pipeline
  std::map<int64_t, Open> open_;     // by the request's number
};

}  // namespace

// The store takes at most 8 MiB at a time.
std::vector<Json> exchange_json(Job& job, const Json& value) {
  constexpr size_t kPartBytes = size_t{4} << 20;
  if (job.size() == 1) return {value};
  std::string own;
  Json::to_cbor(value, own);
  std::vector<std::string> all(job.size());
  for (size_t sent = 0, longest = kPartBytes; longest == kPartBytes; sent += kPartBytes) {
    const std::vector<std::string> parts =
        job.exchange(own.substr(std::min(sent, own.size()), kPartBytes));
    longest = std::ranges::max(parts, {}, &std::string::size).size();
    for (size_t rank = 0; rank < all.size(); ++rank) all[rank] += parts[rank];
  }
  std::vector<Json> values;
  values.reserve(all.size());
  for (const std::string& bytes : all) values.push_back(Json::from_cbor(bytes));
  return values;
}

void answer_in_order(Generator& generator, Job& job, const RequestSource& source,
                     const AnswerSink& sink) {
  const MeshView& pipelines = generator.options().position.replicas;
  const int ranks_in_one = job.size() / pipelines.size;
  Ledger ledger(pipelines.size);
  for (;;) {
    const Json dealt = exchange_json(
        job,
        job.rank() == 0 ? ledger.deal(source, generator.options().bounds.sequences) : Json())[0];
    for (int pipeline = 0; pipeline < pipelines.size; ++pipeline) {
      for (Request& request : dealt[pipeline].get<std::vector<Request>>()) {
        ledger.note_request(pipeline, request);
        if (pipeline == pipelines.rank) generator.add(std::move(request));
      }
    }
    if (ledger.is_settled()) return;
    const std::vector<GeneratedAnswer> finished = generator.advance();
    const std::vector<Json> of_ranks =
        exchange_json(job, job.rank() % ranks_in_one == 0 ? Json(finished) : Json::array());
    for (int rank = 0; rank < job.size(); ++rank) {
      for (const Json& answer : of_ranks[rank])
        ledger.note_answer(rank / ranks_in_one, answer, sink);
    }
  }
}

std::vector<std::vector<GeneratedAnswer>> answer_all(EngineCore& engine, const Architecture& model,
                                                     GeneratorOptions options,
                                                     std::vector<Request> requests) {
  Generator generator(engine, model, std::move(options));
  std::vector<std::vector<GeneratedAnswer>> all;
  size_t asked = 0;
  answer_in_order(
      generator, engine.job(),
      [&] {
        return asked < requests.size() ? std::optional(std::move(requests[asked++])) : std::nullopt;
      },
      [&](std::vector<GeneratedAnswer> answers) { all.push_back(std::move(answers)); });
  return all;
}

}  // namespace zerotrain
