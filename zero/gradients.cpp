#include "zero/gradients.h"

#include <cmath>

namespace zerotrain {

Gradients::Gradients(const Layout& layout, Ledger& ledger, Mesh& mesh)
    : layout_(layout),
      device_(ledger.device()),
      mesh_(mesh),
      sinks_(allocate_slots(ledger, layout, layout.gradient_slots)),
      stored_(layout.groups.size()),
      staging_(ledger.allocate(Category::kStaging, layout.staging_size,
                               layout.options.communication_dtype)) {
  for (size_t g = 0; g < layout.groups.size(); ++g) {
    if (!layout.groups[g].trainable) continue;
    stored_[g] = {ledger, Category::kGradients, layout.groups[g], layout.cuts_gradients,
                  layout.options.accumulation_dtype};
    if (!sinks_[g].defined()) sinks_[g] = stored_[g].buffer();
  }
}

Buffers Gradients::open(int block, MicroStep micro_step) {
  Buffers buffers;
  for (const int group : layout_.blocks[block].groups) {
    if (!layout_.groups[group].trainable) continue;
    const bool first_to_add = block == layout_.groups[group].blocks.back();
    if (first_to_add && (has_slot(group) || micro_step.first))
      device_.compute().fill(sinks_[group], 0);
    buffers.push_back(sinks_[group]);
  }
  return buffers;
}

void Gradients::close(int block, MicroStep micro_step) {
  for (const int group : layout_.blocks[block].groups) {
    if (!layout_.groups[group].trainable || block != layout_.groups[group].blocks.front()) continue;
    if (layout_.cuts_gradients) {
      reduce(group, sinks_[group], micro_step.first);
    } else {
      const Buffer& whole = stored_[group].buffer();
      if (has_slot(group)) deposit(whole, sinks_[group], micro_step.first);
      if (micro_step.last && layout_.data_size > 1) reduce(group, whole, /*overwrite=*/true);
    }
    if (has_slot(group) && device_.poisons()) device_.reduce().fill(sinks_[group], NAN);
  }
}

void Gradients::deposit(const Buffer& target, const Buffer& gradient, bool overwrite) {
  if (overwrite) {
    device_.reduce().copy(target, gradient);
  } else {
    device_.reduce().add(target, gradient);
  }
}

// The communication type is the only thing that decides a stripe's path: a parameter larger than a
// bucket is just several stripes.
void Gradients::reduce(int group, const Buffer& whole, bool overwrite) {
  for (const Stripe& stripe : layout_.groups[group].stripes) {
    Buffer wire = whole.slice(stripe.whole);
    if (wire.dtype() != layout_.options.communication_dtype) {
      const Buffer cast = staging_.slice({0, wire.size()});
      device_.reduce().copy(cast, wire);
      wire = cast;
    }
    const Buffer target = stored_[group].own(stripe.own);
    Buffer sum =
        wire.slice(Range{0, stripe.own.size}.shifted(stripe.own.in_whole - stripe.whole.begin));
    if (layout_.cuts_optimizer) {
      if (overwrite && target.dtype() == wire.dtype()) sum = target;
      mesh_.reduce().reduce_scatter(sum, wire);
    } else {
      mesh_.reduce().all_reduce(wire);
    }
    deposit(target, sum, overwrite);
  }
}

// Replicas are laid out alike, so their shards match element for element. Equal gradients are
// taken from the primary all the same, since GPU kernels do not round alike from run to run.
void Gradients::reconcile_replicas() {
  for (size_t g = 0; g < layout_.groups.size(); ++g) {
    const Replication& replication = layout_.groups[g].replication;
    if (!layout_.groups[g].trainable || replication.sets == 0) continue;
    const at::Tensor gradient = stored_[g].buffer().tensor();
    device_.compute().submit({.writes = {stored_[g].buffer()}}, [&] {
      const at::Tensor of_sets = gradient.new_zeros({replication.sets, gradient.numel()});
      if (replication.partial_gradient || replication.primary)
        of_sets[replication.set].copy_(gradient);
      mesh_.tensor().all_reduce(Buffer(of_sets));
      gradient.copy_(of_sets[replication.set]);
    });
  }
}

}  // namespace zerotrain
