// Deals requests to the pipelines as they have room, and puts their answers back in order.
#pragma once

#include "core/json.h"
#include "generation/generator.h"

namespace zerotrain {

// Gives requests with rising numbers, and then nothing.
using RequestSource = std::function<std::optional<Request>()>;
// Gets all of a request's answers.
using AnswerSink = std::function<void(std::vector<GeneratedAnswer>)>;

// Collective. Only rank 0's source is called. Every rank's sink gets the answers, in the order of
// the requests.
void answer_in_order(Generator& generator, Job& job, const RequestSource& source,
                     const AnswerSink& sink);

// Job::exchange for values of any size, whose strings may be any bytes.
std::vector<Json> exchange_json(Job& job, const Json& value);

// The answers to each of some requests, which every rank has. The generator lives only for this
// call.
std::vector<std::vector<GeneratedAnswer>> answer_all(EngineCore& engine, const Architecture& model,
                                                     GeneratorOptions options,
                                                     std::vector<Request> requests);

}  // namespace zerotrain
