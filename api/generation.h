#pragma once

#include "runtime/setup/engine_builder.h"
#include "zerotrain/generation.h"

namespace zerotrain {

// Implements Engine::generate.
std::vector<Completion> generate_with(EngineCore& engine, const EngineBuilder& builder,
                                      const Placement& placement,
                                      std::span<const std::vector<int32_t>> prompts,
                                      const GenerationOptions& options);

}  // namespace zerotrain
