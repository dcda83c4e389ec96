#include "generation/scheduler.h"

#include <numeric>

#include "core/error.h"
#include "kernels/decoding/ops.h"

namespace zerotrain {
namespace {

// A prompt's last token goes through as a decode, so a prefill never needs logits.
int64_t prefill_end(const GrowingSequence& sequence) {
  return sequence.is_kept ? sequence.request->kept_tokens : sequence.length - 1;
}

int64_t pages_missing(const GrowingSequence& sequence, int64_t tokens) {
  return std::max<int64_t>(ceil_div(tokens, kPageTokens) - std::ssize(sequence.pages), 0);
}

}  // namespace

// The lowest numbers go first, and the latest released, so a CPU touches only the pages that it
// needs.
SharedNumbers::SharedNumbers(int64_t count) : holders_(count), free_(count) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

int64_t SharedNumbers::take() {
  const int64_t number = free_.back();
  free_.pop_back();
  share(number);
  return number;
}

void SharedNumbers::release(int64_t number) {
  if (--holders_[number] == 0) free_.push_back(number);
}

Scheduler::Scheduler(const GenerationBounds& bounds, int stages, std::vector<int64_t> rope_limits)
    : bounds_(bounds),
      stages_(stages),
      rope_limits_(std::move(rope_limits)),
      pages_(bounds.cache_tokens / kPageTokens),
      slots_(bounds.sequences) {}

void Scheduler::add(Request request) {
  const int64_t length = std::ssize(request.prompt);
  ZEROTRAIN_ASSERT(request.kept_tokens < length &&
                   length + request.limit - 1 <= bounds_.cache_tokens);
  const auto shared = std::make_shared<const Request>(std::move(request));
  queue_.push_back(std::make_shared<GrowingSequence>(GrowingSequence{
      shared, {0, shared->answers}, shared->kept_tokens > 0, shared->prompt, length}));
}

int64_t Scheduler::rope_choice(int64_t length) const {
  return std::ranges::count_if(rope_limits_, [&](int64_t limit) { return length > limit; });
}

// Passes run in order on every stage, so what one pass releases, the next can use.
ScheduledPass Scheduler::next_pass() {
  std::erase_if(queue_, [&](const Entry& entry) {
    const bool is_over = entry->is_finished || entry->new_tokens() == entry->request->limit;
    if (is_over) evict(*entry);
    return is_over;
  });
  prefill_room_ = bounds_.prefill_tokens;
  // The stages should get equally many, even if there are few.
  int64_t answers = 0;
  for (const Entry& entry : queue_) answers += entry->answers.size();
  decode_room_ = ceil_div(std::min(answers, bounds_.sequences), stages_);
  bool admits = true;
  int64_t promised_slots = 0;  // to the answers that have yet to fork
  for (size_t index = 0; index < queue_.size(); ++index) {
    if (!queue_[index]->slot) {
      admits = admits && admit(*queue_[index], promised_slots);
      if (!admits) continue;
    }
    const Entry entry = queue_[index];
    if (!entry->is_trunk() || (entry->cached == prefill_end(*entry) && fork(index))) {
      advance(index);
      continue;
    }
    prefill(entry, prefill_end(*entry));
    promised_slots += entry->answers.size() - (entry->is_kept ? 0 : 1);
  }
  std::ranges::stable_partition(
      pass_.prefills, [](const ScheduledPass::Chunk& chunk) { return chunk.positions.begin == 0; });
  ++passes_;
  return std::exchange(pass_, {});
}

// Each sequence in the cache must still be able to take a page, or the newcomer would soon be
// evicted. A prompt that can go through in one pass waits for that, since its attention is then
// much faster.
bool Scheduler::admit(GrowingSequence& sequence, int64_t promised_slots) {
  if (std::ssize(sequence.tokens) < sequence.length) return false;
  if (kept_) adopt_kept(sequence);
  if (sequence.slot) return true;
  const int64_t others = bounds_.sequences - slots_.free() + promised_slots;
  const int64_t pages = pages_missing(sequence, sequence.length);
  if (slots_.free() <= promised_slots || pages_.free() < pages + others ||
      prefill_room_ < std::min(prefill_end(sequence), bounds_.prefill_tokens))
    return false;
  pass_.cleared_slots.push_back(sequence.slot.emplace(slots_.take()));
  sequence.rope_choice = rope_choice(sequence.length);
  while (pages_missing(sequence, prefill_end(sequence)) > 0)
    sequence.pages.push_back(pages_.take());
  return true;
}

// A recurrent state cannot be rewound, so the sequence must start with all that was kept.
void Scheduler::adopt_kept(GrowingSequence& sequence) {
  const int64_t cached = kept_->cached;
  if (cached <= prefill_end(sequence) && kept_->rope_choice == rope_choice(sequence.length) &&
      std::equal(kept_->tokens.begin(), kept_->tokens.begin() + cached, sequence.tokens.begin()) &&
      pages_missing(*kept_, sequence.length) <= pages_.free()) {
    sequence.slot = std::exchange(kept_->slot, {});
    sequence.pages = std::exchange(kept_->pages, {});
    sequence.cached = cached;
    sequence.rope_choice = kept_->rope_choice;
    while (pages_missing(sequence, prefill_end(sequence)) > 0)
      sequence.pages.push_back(pages_.take());
  }
  drop_kept();
}

void Scheduler::drop_kept() {
  if (const Entry kept = std::exchange(kept_, nullptr)) evict(*kept);
}

// Puts the trunk's next answer at `index`. It shares the full pages, and gets a copy of the rest.
bool Scheduler::fork(size_t index) {
  const Entry trunk = queue_[index];
  const int64_t full_pages = trunk->cached / kPageTokens;
  const bool has_room =
      slots_.free() > 0 && make_room(index, std::ssize(trunk->pages) - full_pages);
  const auto is_cached = [](const Entry& entry) { return entry->slot.has_value(); };
  if (!has_room && std::any_of(queue_.begin(), queue_.begin() + std::ptrdiff_t(index), is_cached))
    return false;

  const auto answer = std::make_shared<GrowingSequence>(*trunk);
  answer->answers.end = ++trunk->answers.begin;
  answer->is_kept = false;
  if (!has_room) {
    // The cache has room for only one sequence, so the other answers must start over.
    std::tie(trunk->slot, trunk->pages, trunk->cached) =
        std::tuple(std::nullopt, std::vector<int64_t>(), 0);
  } else {
    answer->slot = slots_.take();
    if (trunk->cached == 0) {
      pass_.cleared_slots.push_back(*answer->slot);
    } else {
      pass_.copied_slots.from.push_back(*trunk->slot);
      pass_.copied_slots.to.push_back(*answer->slot);
    }
    for (int64_t page = 0; page < full_pages; ++page) pages_.share(answer->pages[page]);
    if (full_pages < std::ssize(answer->pages)) {
      pass_.copied_pages.from.push_back(answer->pages.back());
      pass_.copied_pages.to.push_back(answer->pages.back() = pages_.take());
    }
  }
  queue_[index] = answer;
  if (!trunk->answers.empty()) {
    queue_.insert(queue_.begin() + std::ptrdiff_t(index) + 1, trunk);
  } else if (trunk->slot) {
    drop_kept();
    kept_ = trunk;
  }
  return true;
}

void Scheduler::prefill(const Entry& entry, int64_t end) {
  const Range positions{entry->cached, std::min(end, entry->cached + prefill_room_)};
  if (positions.empty()) return;
  pass_.prefills.push_back({entry, positions, entry->length, *entry->slot, entry->pages});
  prefill_room_ -= positions.size();
  entry->cached = positions.end;
}

void Scheduler::advance(size_t index) {
  const Entry entry = queue_[index];
  GrowingSequence& sequence = *entry;
  if (sequence.rope_choice != rope_choice(sequence.length)) return evict(sequence);
  const bool prefills = sequence.cached < prefill_end(sequence);
  if (!prefills && (passes_ < sequence.next_pass || decode_room_ == 0)) return;
  const int64_t end = prefills ? prefill_end(sequence) : sequence.length;
  if (!make_room(index, pages_missing(sequence, end))) return;
  while (pages_missing(sequence, end) > 0) sequence.pages.push_back(pages_.take());
  if (prefills) return prefill(entry, end);
  pass_.decodes.push_back({entry, {sequence.cached, end}, end, *sequence.slot, sequence.pages});
  --decode_room_;
  sequence.cached = sequence.length++;
  sequence.next_pass = passes_ + stages_;
}

// Only the sequences after `index` are evicted, and this pass has none of them yet.
bool Scheduler::make_room(size_t index, int64_t pages) {
  if (pages_.free() < pages) drop_kept();
  for (size_t last = queue_.size() - 1; pages_.free() < pages && last > index; --last)
    evict(*queue_[last]);
  return pages_.free() >= pages;
}

void Scheduler::evict(GrowingSequence& sequence) {
  if (const std::optional<int64_t> slot = std::exchange(sequence.slot, {})) slots_.release(*slot);
  for (const int64_t page : std::exchange(sequence.pages, {})) pages_.release(page);
  sequence.cached = 0;
}

}  // namespace zerotrain
