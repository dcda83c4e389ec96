#include "generation/cache.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/tensor.h>

#include "models/language_model.h"

namespace zerotrain {
namespace {

Allocation allocation_of(const CachedTensor& tensor, const CacheOptions& options) {
  const int64_t rows = tensor.per_token ? options.bounds.cache_tokens : options.bounds.sequences;
  return {Category::kCache, rows * element_count(tensor.row),
          tensor.in_fp32 ? DType::kFp32 : options.dtype};
}

// A byte for each token, in words of four.
CachedTensor marks_of(const CacheOptions& options) {
  return {.row = {ceil_div(options.marked_tokens, 4)}, .in_fp32 = true};
}

at::Tensor indices_for(const Tensors& tensors, const std::vector<int64_t>& indices) {
  return sent_to(tensors.front().device(), at::tensor(at::ArrayRef(indices)));
}

void copy_rows(const Tensors& tensors, const ScheduledPass::Copies& copies) {
  if (tensors.empty() || copies.from.empty()) return;
  const at::Tensor from = indices_for(tensors, copies.from);
  const at::Tensor to = indices_for(tensors, copies.to);
  for (const at::Tensor& tensor : tensors) tensor.index_copy_(0, to, tensor.index_select(0, from));
}

}  // namespace

std::vector<Allocation> cache_allocations(const Model& blocks, const CacheOptions& options) {
  std::vector<Allocation> all = {allocation_of(marks_of(options), options)};
  for (const auto& block : blocks) {
    for (const CachedTensor& tensor : cached_tensors_of(*block))
      all.push_back(allocation_of(tensor, options));
  }
  return all;
}

GenerationCache::GenerationCache(const Model& blocks, const CacheOptions& options,
                                 MemoryTracker& memory_tracker)
    : marked_tokens_(options.marked_tokens) {
  const GenerationBounds& bounds = options.bounds;
  const auto allocate = [&](const CachedTensor& tensor) {
    Shape shape = tensor.row;
    shape.insert(shape.begin(), tensor.per_token ? bounds.cache_tokens : bounds.sequences);
    at::Tensor rows = memory_tracker.allocate(allocation_of(tensor, options)).tensor().view(shape);
    tensor.per_token ? by_page_.push_back(rows.unflatten(0, {-1, kPageTokens}))
                     : by_slot_.push_back(rows);
    return rows;
  };
  for (const auto& block : blocks) {
    Tensors& own = (*of_blocks_)[block.get()];
    std::ranges::transform(cached_tensors_of(*block), std::back_inserter(own), allocate);
  }
  if (marked_tokens_ > 0) allocate(marks_of(options));
}

at::Tensor GenerationCache::marks() const {
  return marked_tokens_ > 0 ? by_slot_.back().view(at::kBool).narrow(1, 0, marked_tokens_)
                            : at::Tensor();
}

void GenerationCache::prepare(const ScheduledPass& pass) const {
  copy_rows(by_page_, pass.copied_pages);
  copy_rows(by_slot_, pass.copied_slots);
  if (by_slot_.empty() || pass.cleared_slots.empty()) return;
  const at::Tensor cleared = indices_for(by_slot_, pass.cleared_slots);
  for (const at::Tensor& tensor : by_slot_) tensor.index_fill_(0, cleared, 0);
}

void GenerationCache::mark(const at::Tensor& slots, const at::Tensor& ids) const {
  if (marked_tokens_ == 0) return;
  const at::Tensor bytes = by_slot_.back().view(at::kBool);
  bytes.flatten().index_fill_(0, slots * bytes.size(1) + ids, true);
}

}  // namespace zerotrain
