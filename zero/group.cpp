#include "zero/group.h"

#include <map>
#include <numeric>

#include "core/error.h"
#include "kernels/moment_codes.h"

namespace zerotrain {
namespace {

// Parameters and the ranks' parts start on multiples of this, which suits every vector unit and
// GEMM, and never divides a block of 4-bit codes.
constexpr int64_t kAlignment = kNf4Block;

struct Declaration {
  const Parameter* parameter;
  std::vector<int> blocks;
};

// Each distinct parameter, in the order of first use.
std::vector<Declaration> declarations_of(const Model& model) {
  std::vector<Declaration> declarations;
  std::map<std::string, size_t> index_of;
  for (int block = 0; block < std::ssize(model); ++block) {
    for (const Parameter& parameter : model[block]->parameters()) {
      const auto [entry, is_new] = index_of.try_emplace(parameter.name, declarations.size());
      if (is_new) declarations.push_back({&parameter});
      Declaration& declaration = declarations[entry->second];
      if (declaration.parameter->shape != parameter.shape) {
        throw InputError("the parameter {} is declared as both {} and {}", parameter.name,
                         describe(declaration.parameter->shape), describe(parameter.shape));
      }
      if (is_new || declaration.blocks.back() != block) declaration.blocks.push_back(block);
    }
  }
  return declarations;
}

// The largest divisor of `block` such that no slice of the parameter starts, ends or skips inside a
// quantization block of that size.
int64_t common_block(const Parameter& parameter, int64_t block) {
  for (const Slice& piece : parameter.pieces) {
    for (const int64_t measure :
         {piece.box.offset, piece.box.run, piece.box.stride, piece.range.begin, piece.range.end})
      block = std::gcd(block, measure);
  }
  return block;
}

Decay decay_of(const Parameter& parameter) {
  if (parameter.constant) return Decay::kNever;
  return parameter.bias_or_norm ? Decay::kUnlessExempt : Decay::kAlways;
}

// A parameter with padding after it does not qualify, since the padding must be zeroed.
bool skips_zeroing(const Parameter& parameter) {
  return parameter.overwrites_gradient && parameter.size() % kAlignment == 0;
}

bool can_sum_in_matmul(const Parameter& parameter) {
  return parameter.sums_in_matmul && skips_zeroing(parameter);
}

void place_parameters(ParameterGroup& group) {
  std::ranges::stable_partition(group.parameters, skips_zeroing);
  std::ranges::stable_partition(group.parameters, can_sum_in_matmul);
  for (const Parameter& parameter : group.parameters) {
    group.offsets.push_back(group.unsharded_size);
    group.unsharded_size += round_up(parameter.size(), kAlignment);
    if (skips_zeroing(parameter)) group.unzeroed_size = group.unsharded_size;
    if (can_sum_in_matmul(parameter) && group.blocks.size() == 1)
      group.summed_in_matmul_size = group.unsharded_size;
  }
}

void find_slices(ParameterGroup& group) {
  const int64_t elements_per_bucket = group.buckets.front().unsharded.size();
  for (size_t i = 0; i < group.parameters.size(); ++i) {
    Range place{0, group.offsets[i]};
    for (const Slice& piece : group.parameters[i].pieces) {
      place = {place.end, place.end + piece.size()};
      for (int64_t b = place.begin / elements_per_bucket; b * elements_per_bucket < place.end;
           ++b) {
        Bucket& bucket = group.buckets[b];
        const Range held = place.intersect(bucket.own);
        if (held.empty()) continue;
        bucket.slices.push_back({held.shifted(-bucket.own.begin),
                                 piece.subslice(held.shifted(-place.begin)),
                                 decay_of(group.parameters[i])});
      }
    }
    ZEROTRAIN_ASSERT(place.end == group.offsets[i] + group.parameters[i].size());
  }
}

// A part that is all padding gets a block too, so that no buffer is empty.
void place_8bit_moments(ParameterGroup& group) {
  int64_t in_shard = 0;
  for (Bucket& bucket : group.buckets) {
    Range in_part;
    for (LocalSlice& held : bucket.slices)
      held.moment_words = in_part = {in_part.end, in_part.end + moment_words(held.in_part.size())};
    bucket.moment_words = {in_shard, in_shard + std::max(in_part.end, kWordsInAMomentBlock)};
    in_shard = bucket.moment_words.end;
  }
}

}  // namespace

void ParameterGroup::shard(int part, int part_count, int64_t longest) {
  parts = part_count;
  const int64_t unit = kAlignment * parts;
  longest = std::max(unit, longest / unit * unit);
  unsharded_size = round_up(unsharded_size, unit);
  for (int64_t begin = 0; begin < unsharded_size; begin += longest) {
    const Range unsharded{begin, std::min(begin + longest, unsharded_size)};
    const Range first{0, unsharded.size() / parts};
    buckets.push_back(
        {unsharded, first.shifted(begin + part * first.size()), first.shifted(begin / parts)});
  }
  if (!buckets.empty()) find_slices(*this);
  place_8bit_moments(*this);
}

std::vector<ParameterGroup> group_parameters(const Model& model, bool training) {
  std::vector<ParameterGroup> groups;
  for (const auto& [parameter, blocks] : declarations_of(model)) {
    const bool trainable = training && parameter->trainable;
    ZEROTRAIN_ASSERT(!(trainable && parameter->quantized));
    auto group = std::ranges::find_if(groups, [&](const ParameterGroup& other) {
      return other.blocks == blocks && other.trainable == trainable &&
             other.replication == parameter->replication &&
             other.expert_parallel == parameter->expert_parallel &&
             other.packing.has_value() == parameter->quantized;
    });
    if (group == groups.end()) {
      group = groups.insert(
          group, {blocks, trainable, parameter->replication, parameter->expert_parallel});
    }
    if (parameter->quantized)
      group->packing = {common_block(*parameter, group->packing.value_or(Nf4Packing()).block)};
    group->parameters.push_back(*parameter);
  }
  std::ranges::for_each(groups, place_parameters);
  return groups;
}

}  // namespace zerotrain
