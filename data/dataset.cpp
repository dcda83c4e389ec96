#include "data/dataset.h"

#include <numeric>

#include "core/checksum.h"

namespace zerotrain {

void Dataset::add(Sequence sample) {
  tokens_.insert(tokens_.end(), sample.tokens.begin(), sample.tokens.end());
  labels_.insert(labels_.end(), sample.labels.begin(), sample.labels.end());
  ends_.push_back(std::ssize(tokens_));
  target_count_ += sample.target_count();
}

Sequence Dataset::operator[](int64_t index) const {
  const int64_t begin = index == 0 ? 0 : ends_[index - 1];
  const auto size = static_cast<size_t>(ends_[index] - begin);
  return {{tokens_.data() + begin, size}, {labels_.data() + begin, size}};
}

int64_t Dataset::most_tokens_in(int64_t samples) const {
  std::vector<int64_t> lengths(ends_.size());
  std::adjacent_difference(ends_.begin(), ends_.end(), lengths.begin());
  const auto end = lengths.begin() + std::min(samples, size());
  std::ranges::nth_element(lengths, end, std::greater());
  return std::accumulate(lengths.begin(), end, int64_t{0});
}

std::string Dataset::fingerprint() const {
  Checksum checksum;
  for (int64_t index = 0; index < size(); ++index) {
    const auto [tokens, labels] = (*this)[index];
    const auto length = static_cast<int64_t>(tokens.size());
    checksum.add(&length, sizeof length)
        .add(tokens.data(), tokens.size_bytes())
        .add(labels.data(), labels.size_bytes());
  }
  return checksum.hex();
}

}  // namespace zerotrain
