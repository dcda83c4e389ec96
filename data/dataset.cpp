#include "data/dataset.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <ranges>
#include <utility>

namespace zerotrain {
namespace {

constexpr int64_t kFlushBytes = int64_t{1} << 20;
constexpr int64_t kChecksumDigits = 16;

template <class Items>
void append_bytes(std::string& bytes, const Items& items) {
  bytes.append(reinterpret_cast<const char*>(std::data(items)), std::span(items).size_bytes());
}

}  // namespace

SampleSize& SampleSize::operator+=(const SampleSize& other) {
  sequences += other.sequences;
  tokens += other.tokens;
  targets += other.targets;
  squared_lengths += other.squared_lengths;
  pairs += other.pairs;
  return *this;
}

Dataset::Dataset(const File& file) : byte_count_(file.size()) {
  std::array<int64_t, 2> offsets{};
  const int64_t end = byte_count_ - int64_t{sizeof offsets} - kChecksumDigits;
  if (end > 0) file.read_at(end, offsets.data(), sizeof offsets);
  const auto [index, summary_start] = offsets;
  if (end <= 0 || index < 0 || index > summary_start || summary_start > end)
    throw Error("{} is damaged", file.path().string());
  bytes_ = file.map();
  ::madvise(const_cast<std::byte*>(bytes_.get()), byte_count_, MADV_RANDOM);
  index_ = {reinterpret_cast<const Entry*>(bytes_.get() + index),
            (summary_start - index) / sizeof(Entry)};
  reading_json(file.path(), [&] {
    const Json summary = Json::parse(bytes_.get() + summary_start, bytes_.get() + end);
    total_ = {summary.at("sequences"), summary.at("tokens"), summary.at("targets")};
    total_.pairs = summary.at("pairs");
    lengths_ = summary.at("lengths");
    fingerprint_ = summary.at("fingerprint");
    provenance_ = summary.at("provenance");
  });
}

bool Dataset::is_intact(const File& file, Log& log) {
  const int64_t covered = file.size() - kChecksumDigits;
  if (covered < 0) return false;
  Checksum checksum;
  int64_t done = 0;
  file.for_each_chunk({0, covered}, [&](std::string_view chunk) {
    checksum.add(chunk);
    log.progress("checking the cached tokens", done += std::ssize(chunk), covered);
  });
  std::string stored(kChecksumDigits, '\0');
  file.read_at(covered, stored.data(), kChecksumDigits);
  return stored == checksum.hex();
}

Range Dataset::samples_of_source(size_t source) const {
  return {source == 0 ? 0 : provenance_.source_ends.at(source - 1),
          provenance_.source_ends.at(source)};
}

void Dataset::mix(const std::vector<double>& weights) {
  const double all = std::reduce(weights.begin(), weights.end());
  double so_far = 0;
  int64_t assigned = 0;
  int64_t most_repeats = 1;
  for (size_t source = 0; source < weights.size(); ++source) {
    so_far += weights[source];
    const int64_t end = std::llround(so_far / all * static_cast<double>(size()));
    const int64_t quota = quotas_.emplace_back(end - std::exchange(assigned, end));
    const int64_t own = samples_of_source(source).size();
    if (own == 0 || quota == 0) {
      throw InputError(
          "under --data-weights, source {} of --data would give none of an epoch's {}. Raise its "
          "weight, or leave it out",
          source + 1, counted(size(), "sample"));
    }
    most_repeats = std::max(most_repeats, ceil_div(quota, own) + (quota % own == 0 ? 0 : 1));
  }
  // A step may now take a long sample several times.
  for (auto& [length, count] : lengths_) count *= most_repeats;
  fingerprint_ = Checksum().add(Json{fingerprint_, quotas_, provenance_.source_ends}.dump()).hex();
}

int64_t Dataset::most_tokens_if_truncated(int64_t samples, int64_t length) const {
  int64_t tokens = 0;
  for (const auto& [full_length, count] : std::views::reverse(lengths_)) {
    const int64_t taken = std::min(count, samples);
    tokens += taken * std::min(full_length, length);
    samples -= taken;
  }
  return tokens;
}

SampleSize Dataset::size_of_sample(int64_t index) const {
  const Entry& entry = index_[index];
  return {entry.sequences, entry.tokens, entry.targets, entry.squared_lengths,
          entry.chosen_sequences > 0 ? 1 : 0};
}

std::array<int64_t, 2> Dataset::targets_of_answers(int64_t index) const {
  const std::vector<Sequence> sequences = (*this)[index];
  int64_t chosen = 0;
  for (const Sequence& sequence : std::span(sequences).first(index_[index].chosen_sequences))
    chosen += sequence.target_count();
  return {chosen, index_[index].targets - chosen};
}

std::vector<Sequence> Dataset::operator[](int64_t index) const {
  std::vector<Sequence> sequences(index_[index].sequences);
  const auto* next = reinterpret_cast<const int32_t*>(bytes_.get() + index_[index].offset);
  for (Sequence& sequence : sequences) {
    const auto length = static_cast<size_t>(next[0]);
    sequence = {{next + 2, length}, {next + 2 + (next[1] != 0 ? length : 0), length}};
    next = sequence.labels.data() + length;
  }
  return sequences;
}

std::string_view Dataset::attachment_of(int64_t index) const {
  const int32_t* size = std::to_address((*this)[index].back().labels.end());
  return {reinterpret_cast<const char*>(size + 1), static_cast<size_t>(*size)};
}

std::vector<bool> Dataset::tokens_used(int64_t vocabulary) const {
  std::vector<bool> used(vocabulary);
  for (int64_t sample = 0; sample < size(); ++sample) {
    for (const Sequence& sequence : (*this)[sample]) {
      for (const int32_t id : sequence.tokens) used[id] = true;
    }
    if (sample % 4096 == 0) release_pages();
  }
  return used;
}

void Dataset::release_pages() const {
  ::madvise(const_cast<std::byte*>(bytes_.get()), byte_count_, MADV_DONTNEED);
}

void DatasetWriter::add(std::span<const Sequence> sample, size_t chosen,
                        std::string_view attachment) {
  const int64_t offset = written_ + std::ssize(pending_);
  SampleSize size{.pairs = chosen > 0 ? 1 : 0};
  for (const Sequence& sequence : sample) {
    const auto& [tokens, labels, number] = sequence;
    const int64_t length = std::ssize(tokens);
    const bool own_labels = !std::ranges::equal(tokens, labels);
    append_bytes(pending_, std::array{static_cast<int32_t>(length), own_labels ? 1 : 0});
    append_bytes(pending_, tokens);
    if (own_labels) append_bytes(pending_, labels);
    size += {1, length, sequence.target_count(), length * length};
    fingerprint_.add(&length, sizeof length)
        .add(tokens.data(), tokens.size_bytes())
        .add(labels.data(), labels.size_bytes());
  }
  if (!attachment.empty()) {
    append_bytes(pending_, std::array{static_cast<int32_t>(attachment.size())});
    pending_.append(attachment).append(-attachment.size() % sizeof(int32_t), '\0');
    fingerprint_.add(attachment);
  }
  if (sample.size() > 1) fingerprint_.add("packed");
  if (chosen > 0 && sample.size() > 2) fingerprint_.add(formatted("{} chosen", chosen));
  const Dataset::Entry entry{offset,
                             static_cast<int32_t>(size.sequences),
                             static_cast<int32_t>(chosen),
                             size.tokens,
                             size.targets,
                             size.squared_lengths};
  append_bytes(pending_index_, std::array{entry});
  total_ += size;
  ++samples_;
  ++lengths_[size.tokens];
  if (std::ssize(pending_) > kFlushBytes) flush();
}

void DatasetWriter::append(std::string_view bytes) {
  file_.append(bytes);
  checksum_.add(bytes);
  written_ += std::ssize(bytes);
}

void DatasetWriter::flush() {
  append(pending_);
  pending_.clear();
  index_file_.append(std::exchange(pending_index_, {}));
}

void DatasetWriter::finish(const Provenance& provenance) {
  flush();
  const int64_t index = round_up(written_, alignof(Dataset::Entry));
  append(std::string(index - written_, '\0'));
  index_file_.for_each_chunk({0, index_file_.size()},
                             [&](std::string_view chunk) { append(chunk); });
  std::string end = Json{{"sequences", total_.sequences}, {"tokens", total_.tokens},
                         {"targets", total_.targets},     {"pairs", total_.pairs},
                         {"lengths", lengths_},           {"fingerprint", fingerprint_.hex()},
                         {"provenance", provenance}}
                        .dump(-1, ' ', false, Json::error_handler_t::replace);
  append_bytes(end, std::array{index, written_});
  append(end);
  file_.append(checksum_.hex());
}

}  // namespace zerotrain
