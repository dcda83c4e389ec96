#include "data/sample_cutter.h"

#include <algorithm>
#include <vector>

namespace zerotrain {

void SampleCutter::add(const Record& record, const EncodedRecord& encoded,
                       const std::string& file) {
  if (encoded.shape == EncodedRecord::Shape::kNone) return;
  if (encoded.shape == EncodedRecord::Shape::kText)
    return add_text(record, encoded.sequences.front().tokens);

  ++provenance_.records;
  if (!provenance_.end_of_turn) provenance_.end_of_turn = encoded.end_of_turn;
  if (!provenance_.end_of_call) provenance_.end_of_call = encoded.end_of_call;
  if (encoded.closed_by_us) ++provenance_.closed_chats;
  if (encoded.tools_unseen) ++provenance_.chats_with_unseen_tools;
  if (encoded.dated) provenance_.clock = options_.clock;

  std::vector<Sequence> sequences;
  int64_t longest = 0;
  int64_t together = 0;
  for (const auto& [tokens, labels] : encoded.sequences) {
    sequences.push_back({tokens, labels});
    ++provenance_.lengths[std::ssize(tokens)];
    longest = std::max(longest, std::ssize(tokens));
    together += std::ssize(tokens);
  }
  const bool one_sample = encoded.shape == EncodedRecord::Shape::kPack && !options_.packing &&
                          together <= options_.max_length;
  provenance_.add_whole({file, record.line, one_sample ? together : longest});
  if (one_sample) return write(sequences);
  if (encoded.shape == EncodedRecord::Shape::kPair) return add_pair(sequences);
  for (const Sequence& sequence : sequences) add_whole(sequence);
}

void SampleCutter::add_text(const Record& record, const TokenIds& tokens) {
  const auto count_record = [&](int64_t length) {
    ++provenance_.records;
    ++provenance_.lengths[length];
  };
  // A file that is all one text has no records, so each of its samples counts as one.
  const bool is_record = record.kind == Record::Kind::kJson;
  if (is_record) count_record(std::ssize(tokens));
  provenance_.has_text = true;

  text_.insert(text_.end(), tokens.begin(), tokens.end());
  std::span rest(text_);
  while (std::ssize(rest) >= (record.last ? 1 : options_.window)) {
    const std::span window = rest.first(std::min<size_t>(rest.size(), options_.window));
    if (is_record || options_.selection.has_all() ||
        options_.selection.has(
            std::stoull(Checksum().add(window.data(), window.size_bytes()).hex(), nullptr, 16))) {
      if (!is_record) count_record(std::ssize(window));
      const Sequence sequence{window, window};
      write({&sequence, 1});
    }
    rest = rest.subspan(window.size());
  }
  text_.erase(text_.begin(), text_.end() - std::ssize(rest));
}

void SampleCutter::add_whole(Sequence sequence) {
  if (std::ssize(sequence.tokens) <= options_.max_length) return write({&sequence, 1});
  const bool cuts = options_.too_long == TooLong::kCut;
  const size_t length = cuts ? options_.max_length : 0;
  const Sequence kept{sequence.tokens.first(length), sequence.labels.first(length)};
  LeftOut& left_out = provenance_.left_out;
  ++(cuts ? left_out.cut_samples : left_out.dropped_samples);
  left_out.tokens += std::ssize(sequence.tokens) - std::ssize(kept.tokens);
  left_out.target_tokens += sequence.target_count() - (cuts ? kept.target_count() : 0);
  if (cuts) write({&kept, 1});
}

// A pair stays whole or goes whole, and needs a target on both sides.
void SampleCutter::add_pair(std::span<const Sequence> pair) {
  std::vector<Sequence> kept;
  LeftOut lost;
  for (const Sequence& side : pair) {
    const size_t length = std::min<size_t>(side.tokens.size(), options_.max_length);
    kept.push_back({side.tokens.first(length), side.labels.first(length)});
    lost.tokens += std::ssize(side.tokens) - std::ssize(kept.back().tokens);
    lost.target_tokens += side.target_count() - kept.back().target_count();
  }
  const bool stays = (lost.tokens == 0 || options_.too_long == TooLong::kCut) &&
                     kept[0].target_count() > 0 && kept[1].target_count() > 0;
  if (stays) write(kept);
  LeftOut& left_out = provenance_.left_out;
  if (lost.tokens == 0) {
    provenance_.untrained += stays ? 0 : 2;
    return;
  }
  (stays ? left_out.cut_samples : left_out.dropped_samples) += 2;
  left_out.tokens += stays ? lost.tokens : std::ssize(pair[0].tokens) + std::ssize(pair[1].tokens);
  left_out.target_tokens +=
      stays ? lost.target_tokens : pair[0].target_count() + pair[1].target_count();
}

void SampleCutter::end_source() {
  packer_.flush();
  provenance_.source_ends.push_back(writer_.samples());
}

void SampleCutter::write(std::span<const Sequence> sample) {
  for (const Sequence& sequence : sample) {
    if (sequence.target_count() == 0) ++provenance_.untrained;
    if (options_.packing) packer_.add(sequence);
  }
  if (!options_.packing) writer_.add(sample);
}

void SampleCutter::finish() {
  const int64_t limit = options_.max_length;
  if (const std::optional<std::string> records = provenance_.describe_longer_than(limit);
      records && options_.too_long == TooLong::kRefuse) {
    throw InputError(
        "{}. That is past the model's context. --seq-len {} or --too-long cut cuts such records, "
        "and --too-long drop leaves them out{}",
        *records, limit,
        options_.may_be_longer ? formatted("; --seq-len {} trains them whole all the same",
                                           provenance_.longest.front().tokens)
                               : "");
  }
  writer_.finish(provenance_);
}

}  // namespace zerotrain
