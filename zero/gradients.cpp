#include "zero/gradients.h"

#include <cmath>

#include "kernels/array.h"

namespace zerotrain {

Gradients::Gradients(const Layout& layout, MemoryTracker& memory_tracker, OffloadCopier& copier,
                     Mesh& mesh, const Kernels& kernels, const Kernels& host_kernels)
    : layout_(layout),
      device_(memory_tracker.device()),
      copier_(copier),
      mesh_(mesh),
      kernels_(kernels),
      host_kernels_(host_kernels) {
  allocate(memory_tracker);
}

void Gradients::release() {
  for (size_t g = 0; g < groups_.size(); ++g) {
    if (!layout_.groups[g].trainable) continue;
    groups_[g].gradient_buffer.wait();
    for (size_t b = 0; b < layout_.groups[g].buckets.size(); ++b) {
      groups_[g].on_device.own(b).wait();
      total(static_cast<int>(g)).own(b).wait();
    }
  }
  for (Buffer* buffer : {&staging_, &host_squares_, &uploaded_squares_}) {
    if (buffer->defined()) std::exchange(*buffer, {}).wait();
  }
  groups_.clear();
}

void Gradients::allocate(MemoryTracker& memory_tracker) {
  groups_.resize(layout_.groups.size());
  staging_ = memory_tracker.allocate(layout_.staging);
  const Buffers pooled = allocate_pool(memory_tracker, layout_.gradient_buffers);
  const Buffers cast_buffers = allocate_pool(memory_tracker, layout_.cast_buffers);
  for (size_t g = 0; g < groups_.size(); ++g) {
    const ParameterGroup& group = layout_.groups[g];
    const GroupStorage& storage = layout_.storage[g];
    if (!group.trainable) continue;
    Group& state = groups_[g];
    if (storage.gradient) {
      state.on_device = {memory_tracker, group, *storage.gradient};
    } else {
      const bool in_place = !cast_buffers[g].defined();
      state.on_device = {in_place ? pooled[g] : cast_buffers[g], group, /*unsharded=*/in_place};
    }
    if (storage.offloaded_gradient)
      state.offloaded = {memory_tracker, group, *storage.offloaded_gradient};
    state.gradient_buffer = pooled[g].defined() ? pooled[g] : state.on_device.buffer();
  }
  if (layout_.options.offloads_optimizer()) {
    host_squares_ = memory_tracker.allocate(
        {Category::kStaging, 1, DType::kFp64, layout_.host_ring.each.place});
    uploaded_squares_ = memory_tracker.allocate({Category::kStaging, 1, DType::kFp64});
  }
}

const FlatBuffer& Gradients::total(int group) const {
  return layout_.options.offloads_optimizer() ? groups_[group].offloaded : groups_[group].on_device;
}

bool Gradients::begins_sum(int group, int block, MicroStep micro_step) const {
  return layout_.groups[group].trainable && block == layout_.groups[group].blocks.back() &&
         (uses_pool(group) || micro_step.first);
}

Range Gradients::buffered(int group, MicroStep micro_step) const {
  const bool in_matmul =
      micro_step.in_matmul && uses_pool(group) && summing_of(group) == Summing::kUnshardedOnDevice;
  return {in_matmul ? layout_.groups[group].summed_in_matmul_size : 0,
          layout_.groups[group].unsharded_size};
}

Buffer Gradients::summed_in_matmul(int group, MicroStep micro_step) const {
  const int64_t size = buffered(group, micro_step).begin;
  return size > 0 ? groups_[group].on_device.buffer().slice({0, size}) : Buffer();
}

Buffers Gradients::open(int block, MicroStep micro_step) {
  Buffers buffers;
  for (const int group : layout_.blocks[block].groups) {
    if (!layout_.groups[group].trainable) continue;
    const Range zeroed{layout_.groups[group].unzeroed_size, gradient_buffer(group).size()};
    if (begins_sum(group, block, micro_step) && !zeroed.empty())
      device_.compute().fill(gradient_buffer(group).slice(zeroed), 0);
    if (const Range used = buffered(group, micro_step); !used.empty())
      buffers.push_back(gradient_buffer(group).slice(used));
  }
  return buffers;
}

Gradients::Summing Gradients::summing_of(int group) const {
  if (!layout_.sharding_of(group).gradients) return Summing::kUnshardedOnDevice;
  return layout_.storage[group].gradient ? Summing::kShardOnDevice : Summing::kShardOffloaded;
}

// A parameter that tensor-parallel ranks replicate is offloaded in `finish`, once those ranks agree
// on its gradient.
void Gradients::offload_final_sum(int group, MicroStep micro_step) {
  if (micro_step.last && layout_.groups[group].replication.sets == 0) offload(group, {});
}

void Gradients::close(int block, MicroStep micro_step) {
  for (const int group : layout_.blocks[block].groups) {
    if (!layout_.groups[group].trainable || block != layout_.groups[group].blocks.front()) continue;
    switch (summing_of(group)) {
      case Summing::kUnshardedOnDevice:
        if (const Range used = buffered(group, micro_step); uses_pool(group) && !used.empty())
          add_to_sum(device_.reduce(), groups_[group].on_device.buffer().slice(used),
                     gradient_buffer(group).slice(used), micro_step, group, 0);
        if (micro_step.last) reduce(group, groups_[group].on_device.buffer(), {});
        offload_final_sum(group, micro_step);
        break;
      case Summing::kShardOnDevice:
        reduce(group, gradient_buffer(group), micro_step);
        offload_final_sum(group, micro_step);
        break;
      case Summing::kShardOffloaded:
        reduce(group, gradient_buffer(group), {});
        offload(group, micro_step);
        break;
    }
    if (uses_pool(group) && device_.poisons()) device_.reduce().fill(gradient_buffer(group), NAN);
  }
}

void Gradients::add_to_sum(Stream& stream, const Buffer& sum, const Buffer& term,
                           MicroStep micro_step, int group, size_t bucket) const {
  if (micro_step.first) return stream.copy(sum, term);
  const auto key = static_cast<uint32_t>(micro_step.rounding.with(group).bits(bucket));
  stream.submit({"add"}, {.reads = {term}, .writes = {sum}},
                [accumulate = kernels_in(sum.memory()).accumulate, sum, term, key] {
                  accumulate({sum.size(), array_of(sum.tensor()), array_of(term.tensor()), key});
                });
}

// A large parameter simply spans several buckets. A group's buckets are reduce-scattered in one
// launch, unless they need a cast and so must take turns in the staging buffer.
void Gradients::reduce(int group, const Buffer& unsharded, MicroStep micro_step) {
  const std::vector<Bucket>& buckets = layout_.groups[group].buckets;
  const Sharding& shards = layout_.sharding_of(group);
  StateCommunicators& ranks = mesh_.state(layout_.groups[group].expert_parallel);
  const bool casts =
      shards.ranks.all.size > 1 && unsharded.dtype() != layout_.options.communication_dtype;
  const size_t at_once = casts ? 1 : buckets.size();
  for (size_t first = 0; first < buckets.size(); first += at_once) {
    Buffers wires;
    Buffers sums;
    for (size_t b = first; b < first + at_once; ++b) {
      const Buffer addends = unsharded.slice(buckets[b].unsharded);
      const Buffer& wire =
          wires.emplace_back(casts ? staging_.slice({0, addends.size()}) : addends);
      if (casts) device_.reduce().copy(wire, addends);
      const Buffer& target = groups_[group].on_device.own(b);
      const bool direct = shards.optimizer && micro_step.first && target.dtype() == wire.dtype();
      sums.push_back(direct ? target
                            : wire.slice(buckets[b].own.shifted(-buckets[b].unsharded.begin)));
      if (!shards.optimizer) ranks.reduce.all_reduce(wire);
    }
    if (shards.optimizer) ranks.reduce.reduce_scatter(sums, wires);
    for (size_t b = first; b < first + at_once; ++b) {
      const Buffer& target = groups_[group].on_device.own(b);
      add_to_sum(device_.reduce(), target, sums[b - first], micro_step, group, b);
      if (micro_step.last) sum_across_replicas(target, ranks.across_replicas);
    }
  }
}

void Gradients::sum_across_replicas(const Buffer& part, Communicator& replicas) {
  if (replicas.size() == 1) return;
  const bool casts = part.dtype() != layout_.options.communication_dtype;
  const Buffer wire = casts ? staging_.slice({0, part.size()}) : part;
  device_.reduce().copy(wire, part);
  replicas.all_reduce(wire);
  device_.reduce().copy(part, wire);
}

// The norm is computed during the offload, so that the end of the step need not wait for another
// read of the offloaded gradients.
void Gradients::offload(int group, MicroStep micro_step) {
  if (!layout_.options.offloads_optimizer()) return;
  for (size_t b = 0; b < layout_.groups[group].buckets.size(); ++b) {
    const Buffer& term = groups_[group].on_device.own(b);
    const Buffer& stored = groups_[group].offloaded.own(b);
    const Buffer sum = micro_step.first ? copier_.staging_for(stored, Memory::kHost)
                                        : copier_.bring(stored, Memory::kHost);
    if (micro_step.first && term.dtype() == sum.dtype()) {
      copier_.copy(sum, term);
    } else {
      add_to_sum(device_.computing_in(Memory::kHost), sum, copier_.bring(term, Memory::kHost),
                 micro_step, group, b);
    }
    if (micro_step.last && counts_in_norm(group)) add_squares(host_squares_, sum);
    copier_.copy(stored, sum);
  }
}

bool Gradients::counts_in_norm(int group) const {
  return layout_.groups[group].replication.primary &&
         layout_.sharding_of(group).ranks.all.rank < layout_.groups[group].parts;
}

void Gradients::add_squares(const Buffer& sum, const Buffer& values) const {
  device_.computing_in(values.memory())
      .submit({"norm", Activity::kOptimizer}, {.reads = {values}, .writes = {sum}},
              [sum_squares = kernels_in(values.memory()).sum_squares, sum, values] {
                sum_squares(
                    {values.size(), array_of(values.tensor()), sum.tensor().data_ptr<double>()});
              });
}

// Gives the tensor-parallel ranks that hold the same parameter the same gradient, to the bit. They
// are laid out alike, so their shards match element for element. Even gradients that are equal in
// theory are taken from the primary rank, since GPU kernels do not round alike from run to run.
void Gradients::reconcile_replicas(int group) {
  const Replication& replication = layout_.groups[group].replication;
  const Buffer& stored = groups_[group].on_device.buffer();
  device_.compute().submit({"reconcile"}, {.writes = {stored}}, [&] {
    const at::Tensor& gradient = stored.tensor();
    const at::Tensor of_sets = gradient.new_zeros({replication.sets, gradient.numel()});
    if (replication.partial_gradient || replication.primary)
      of_sets[replication.set].copy_(gradient);
    mesh_.tensor().all_reduce(Buffer(of_sets));
    gradient.copy_(of_sets[replication.set]);
  });
}

void Gradients::finish(const Buffer& squared_norm) {
  const bool offloaded = layout_.options.offloads_optimizer();
  for (int g = 0; g < std::ssize(groups_); ++g) {
    const ParameterGroup& group = layout_.groups[g];
    if (!group.trainable) continue;
    if (group.replication.sets > 0) {
      reconcile_replicas(g);
      offload(g, {});
    }
    if (offloaded || !counts_in_norm(g)) continue;
    for (size_t b = 0; b < group.buckets.size(); ++b) add_squares(squared_norm, total(g).own(b));
  }
  if (!offloaded) return;
  device_.copy(uploaded_squares_, host_squares_);
  device_.computing_in(Memory::kHost).fill(host_squares_, 0);
  device_.compute().add(squared_norm, uploaded_squares_);
}

}  // namespace zerotrain
