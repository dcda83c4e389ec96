#include "objectives/objective.h"

#include "objectives/distillation.h"
#include "objectives/preference.h"
#include "objectives/sft.h"

namespace zerotrain {

std::unique_ptr<Objective> make_objective(const ObjectiveOptions& options, const Dataset& dataset,
                                          Teacher* teacher) {
  if (options.traits().takes_teacher) return std::make_unique<Distillation>(options, *teacher);
  if (options.kind == ObjectiveKind::kSft) return std::make_unique<Sft>();
  return std::make_unique<Preference>(options, dataset);
}

}  // namespace zerotrain
