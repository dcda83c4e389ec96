#include "data/encoding/packer.h"

namespace zerotrain {

void Packer::add(Sequence sequence) {
  constexpr int64_t kSamplesAtOnce = 256;
  constexpr size_t kMostWaiting = 1 << 16;
  waiting_.emplace_back(std::vector(sequence.tokens.begin(), sequence.tokens.end()),
                        std::vector(sequence.labels.begin(), sequence.labels.end()));
  waiting_tokens_ += std::ssize(sequence.tokens);
  if (waiting_tokens_ >= kSamplesAtOnce * length_ || waiting_.size() == kMostWaiting) flush();
}

void Packer::flush() {
  std::ranges::stable_sort(waiting_, std::greater(),
                           [](const auto& one) { return one.first.size(); });
  std::vector<std::vector<Sequence>> samples;
  std::multimap<int64_t, size_t> by_free_tokens;
  for (const auto& [tokens, labels] : waiting_) {
    auto tightest = by_free_tokens.lower_bound(std::ssize(tokens));
    if (tightest == by_free_tokens.end()) {
      tightest = by_free_tokens.emplace(length_, samples.size());
      samples.emplace_back();
    }
    const auto [free_tokens, sample] = *tightest;
    by_free_tokens.erase(tightest);
    by_free_tokens.emplace(free_tokens - std::ssize(tokens), sample);
    samples[sample].push_back({tokens, labels});
  }
  for (const std::vector<Sequence>& sample : samples) writer_.add(sample);
  waiting_.clear();
  waiting_tokens_ = 0;
}

}  // namespace zerotrain
