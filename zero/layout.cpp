#include "zero/layout.h"

#include <map>

#include "core/error.h"

namespace zerotrain {
namespace {

// Parameters and parts start on multiples of this, which suits every vector unit and GEMM.
constexpr int64_t kAlignment = 64;
// Longer collectives are no faster, and would need a longer staging buffer.
constexpr int64_t kLongestStripe = int64_t{1} << 25;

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

std::vector<ParameterGroup> group_parameters(const Model& model, bool training) {
  std::vector<ParameterGroup> groups;
  for (const auto& [parameter, blocks] : declarations_of(model)) {
    const bool trainable = training && parameter->trainable;
    auto group = std::ranges::find_if(groups, [&](const ParameterGroup& other) {
      return other.blocks == blocks && other.trainable == trainable &&
             other.replication == parameter->replication;
    });
    if (group == groups.end())
      group = groups.insert(group, {blocks, trainable, parameter->replication});
    group->parameters.push_back(*parameter);
    group->offsets.push_back(group->whole_size);
    group->whole_size += round_up(parameter->size(), kAlignment);
  }
  return groups;
}

void cut_into_stripes(ParameterGroup& group, int64_t bucket_size, int part, int parts) {
  const int64_t unit = kAlignment * parts;
  const int64_t longest = std::max(unit, std::min(bucket_size, kLongestStripe) / unit * unit);
  group.whole_size = round_up(group.whole_size, unit);
  group.shard_size = group.whole_size / parts;
  for (int64_t begin = 0; begin < group.whole_size; begin += longest) {
    const Range whole{begin, std::min(begin + longest, group.whole_size)};
    const int64_t size = whole.size() / parts;
    group.stripes.push_back({whole, {begin + part * size, begin / parts, size}});
  }
}

// Calls visit(extent) for each stretch of `range` that this rank owns; joined where they touch.
template <class Visit>
void for_each_own_extent(const ParameterGroup& group, Range range, const Visit& visit) {
  if (!group.is_cut()) return visit(Extent{range.begin, range.begin, range.size()});
  for (auto stripe = group.stripes.begin() + range.begin / group.stripes.front().whole.size();
       stripe != group.stripes.end() && stripe->whole.begin < range.end; ++stripe) {
    const Extent& own = stripe->own;
    const Range shared = range.intersect({own.in_whole, own.in_whole + own.size});
    if (!shared.empty())
      visit(Extent{shared.begin, own.in_shard + shared.begin - own.in_whole, shared.size()});
  }
}

void find_segments(ParameterGroup& group) {
  for (size_t first = 0, last = 0; first < group.parameters.size(); first = last) {
    const bool bias_or_norm = group.parameters[first].bias_or_norm;
    while (last < group.parameters.size() && group.parameters[last].bias_or_norm == bias_or_norm)
      ++last;
    const int64_t end = last < group.offsets.size() ? group.offsets[last] : group.whole_size;
    for_each_own_extent(group, {group.offsets[first], end},
                        [&](Extent own) { group.segments.push_back({own, bias_or_norm}); });
  }
}

void find_slices(ParameterGroup& group) {
  for (size_t i = 0; i < group.parameters.size(); ++i) {
    int64_t begin = group.offsets[i];
    for (const Slice& piece : group.parameters[i].pieces) {
      for_each_own_extent(group, {begin, begin + piece.size()}, [&](Extent own) {
        group.slices.push_back(
            {own, piece.subslice(Range{0, own.size}.shifted(own.in_whole - begin))});
      });
      begin += piece.size();
    }
    ZEROTRAIN_ASSERT(begin == group.offsets[i] + group.parameters[i].size());
  }
}

std::vector<BlockLayout> place_blocks(const Model& model,
                                      const std::vector<ParameterGroup>& groups) {
  std::vector<BlockLayout> blocks(model.size());
  std::map<std::string, ParameterPlace> places;
  for (int g = 0; g < std::ssize(groups); ++g) {
    for (const int block : groups[g].blocks) blocks[block].groups.push_back(g);
    for (size_t i = 0; i < groups[g].parameters.size(); ++i) {
      const Parameter& parameter = groups[g].parameters[i];
      places[parameter.name] = {g, groups[g].offsets[i], parameter.shape};
    }
  }
  for (size_t block = 0; block < model.size(); ++block) {
    for (const Parameter& parameter : model[block]->parameters()) {
      blocks[block].parameters.push_back(places.at(parameter.name));
    }
  }
  return blocks;
}

// Block b has moments b and b + 1, so neighbours never share a slot: one is being gathered, or
// reduced, while the other computes.
Tenant weight_tenant(const ParameterGroup& group) {
  Tenant tenant{group.whole_size};
  for (const int block : group.blocks) tenant.moments.insert({block, block + 1});
  return tenant;
}

// A tied gradient stays from its last block's backward to its first's.
Tenant gradient_tenant(const ParameterGroup& group) {
  Tenant tenant{group.whole_size};
  for (int moment = group.blocks.front(); moment <= group.blocks.back() + 1; ++moment) {
    tenant.moments.insert(moment);
  }
  return tenant;
}

}  // namespace

Layout::Layout(const Model& model, const ZeroOptions& zero, int rank, int ranks)
    : options(zero),
      data_rank(rank),
      data_size(ranks),
      cuts_optimizer(ranks > 1 && zero.stage >= 1),
      cuts_gradients(ranks > 1 && zero.stage >= 2),
      cuts_weights(ranks > 1 && zero.stage >= 3),
      groups(group_parameters(model, zero.training)),
      blocks(place_blocks(model, groups)) {
  // Whole gradients of the model's own type are accumulated right where backward writes them.
  const bool gradients_need_slots = cuts_gradients || zero.accumulation_dtype != zero.dtype;
  const DType reduced_from = cuts_gradients ? zero.dtype : zero.accumulation_dtype;
  std::vector<Tenant> weights;
  std::vector<Tenant> gradients;
  for (ParameterGroup& group : groups) {
    // What has no optimizer state is cut only if weights are.
    const bool cut = group.trainable ? cuts_optimizer : cuts_weights;
    cut_into_stripes(group, zero.bucket_size, cut ? rank : 0, cut ? ranks : 1);
    find_segments(group);
    find_slices(group);
    weights.push_back(cuts_weights ? weight_tenant(group) : Tenant{});
    gradients.push_back(group.trainable && gradients_need_slots ? gradient_tenant(group)
                                                                : Tenant{});
    if (group.trainable && ranks > 1 && reduced_from != zero.communication_dtype) {
      staging_size = std::max(staging_size, group.stripes.front().whole.size());
    }
  }
  weight_slots = assign_slots(weights);
  gradient_slots = assign_slots(gradients);
}

}  // namespace zerotrain
