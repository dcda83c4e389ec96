#include "zero/weights.h"

#include <cmath>

namespace zerotrain {

Weights::Weights(const Layout& layout, Ledger& ledger, Communicator& gather)
    : layout_(layout),
      device_(ledger.device()),
      gather_(gather),
      whole_(allocate_slots(ledger, layout, layout.weight_slots)),
      occupants_(layout.weight_slots.slot_sizes.size(), -1) {
  for (size_t g = 0; g < layout.groups.size(); ++g) {
    stored_.emplace_back(ledger, Category::kWeights, layout.groups[g], layout.cuts_weights,
                         layout.options.dtype);
    if (!whole_[g].defined()) whole_[g] = stored_[g].buffer();
  }
}

void Weights::gather(int group) {
  for (const Stripe& stripe : layout_.groups[group].stripes) {
    gather_.all_gather(whole_[group].slice(stripe.whole), stored_[group].own(stripe.own));
  }
}

Buffers Weights::fetch(int block) {
  Buffers buffers;
  for (const int group : layout_.blocks[block].groups) {
    if (layout_.cuts_weights && std::exchange(occupant_of_slot(group), group) != group)
      gather(group);
    buffers.push_back(whole_[group]);
  }
  return buffers;
}

void Weights::release(int block) {
  if (!layout_.cuts_weights || !device_.poisons()) return;
  for (const int group : layout_.blocks[block].groups) {
    device_.compute().fill(whole_[group], NAN);
    occupant_of_slot(group) = -1;
  }
}

void Weights::publish(int group) {
  if (layout_.cuts_weights) {
    if (occupant_of_slot(group) == group) occupant_of_slot(group) = -1;
  } else if (layout_.groups[group].is_cut()) {
    gather(group);
  }
}

}  // namespace zerotrain
