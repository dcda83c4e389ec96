#include "data/encoding/length_fitter.h"

#include <algorithm>
#include <vector>

#include "data/encoding/record_hash.h"

namespace zerotrain {
namespace {

SampleSize size_of(std::span<const Sequence> sequences) {
  SampleSize size;
  for (const Sequence& sequence : sequences)
    size += {1, std::ssize(sequence.tokens), sequence.target_count()};
  return size;
}

bool have_equal_tokens(const Sequence& a, const Sequence& b) {
  return std::ranges::equal(a.tokens, b.tokens);
}

}  // namespace

void LengthFitter::add(const Record& record, const EncodedRecord& encoded,
                       const std::string& file) {
  if (encoded.shape == EncodedRecord::Shape::kNone) return;
  if (encoded.shape == EncodedRecord::Shape::kText)
    return add_text(record, encoded.sequences.front().tokens, encoded.start_tokens);

  ++provenance_.records;
  if (!provenance_.end_of_turn) provenance_.end_of_turn = encoded.end_of_turn;
  if (!provenance_.end_of_tool_call) provenance_.end_of_tool_call = encoded.end_of_tool_call;
  if (encoded.eos_appended) ++provenance_.closed_chats;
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
  if (encoded.shape == EncodedRecord::Shape::kPair)
    return add_pair(sequences, encoded.chosen_sequences);
  if (encoded.shape == EncodedRecord::Shape::kPrompt) return add_prompt(sequences.front(), encoded);
  for (const Sequence& sequence : sequences) add_whole(sequence);
}

// A prompt is never truncated, since its end is the question.
void LengthFitter::add_prompt(Sequence prompt, const EncodedRecord& encoded) {
  if (std::ssize(prompt.tokens) > options_.max_length) return add_whole(prompt);
  provenance_.has_chats |= encoded.is_chat;
  provenance_.columns.insert(encoded.columns.begin(), encoded.columns.end());
  writer_.add({&prompt, 1}, /*chosen=*/0, encoded.attachment);
}

// Every sample begins with the text's start tokens, as every prompt will at inference.
void LengthFitter::add_text(const Record& record, const TokenIds& tokens, size_t start_tokens) {
  const auto count_record = [&](int64_t length) {
    ++provenance_.records;
    ++provenance_.lengths[length];
  };
  // A file that is all one text has no records, so each of its samples counts as one.
  const bool is_record = record.kind == Record::Kind::kJson;
  if (is_record) count_record(std::ssize(tokens));
  provenance_.has_text = true;

  text_.insert(text_.end(), tokens.begin(), tokens.end());
  const std::span start =
      std::span(text_).first(std::min<size_t>(start_tokens, options_.seq_len - 1));
  const size_t capacity = options_.seq_len - start.size();
  std::span rest = std::span(text_).subspan(start.size());
  for (TokenIds sample; rest.size() >= (record.last ? 1 : capacity);) {
    const std::span part = rest.first(std::min(rest.size(), capacity));
    sample.assign(start.begin(), start.end());
    sample.insert(sample.end(), part.begin(), part.end());
    if (is_record || options_.selection.has_all() ||
        options_.selection.has(hash_of_tokens(sample))) {
      if (!is_record) count_record(std::ssize(sample));
      const Sequence sequence{sample, sample};
      write({&sequence, 1});
    }
    rest = rest.subspan(part.size());
  }
  text_.erase(text_.begin() + (record.last ? 0 : std::ssize(start)),
              text_.end() - std::ssize(rest));
}

void LengthFitter::add_whole(Sequence sequence) {
  if (std::ssize(sequence.tokens) <= options_.max_length) return write({&sequence, 1});
  const bool truncates = options_.too_long == TooLong::kCut;
  const size_t length = truncates ? options_.max_length : 0;
  const Sequence kept{sequence.tokens.first(length), sequence.labels.first(length)};
  LeftOut& left_out = provenance_.left_out;
  ++(truncates ? left_out.truncated_samples : left_out.dropped_samples);
  left_out.tokens += std::ssize(sequence.tokens) - std::ssize(kept.tokens);
  left_out.target_tokens += sequence.target_count() - (truncates ? kept.target_count() : 0);
  if (truncates) write({&kept, 1});
}

// A pair is kept or dropped as a unit. It needs a target in both answers, and answers that differ.
void LengthFitter::add_pair(std::span<const Sequence> pair, size_t chosen_sequences) {
  std::vector<Sequence> kept;
  for (const Sequence& sequence : pair) {
    const size_t length = std::min<size_t>(sequence.tokens.size(), options_.max_length);
    kept.push_back({sequence.tokens.first(length), sequence.labels.first(length)});
  }
  const std::span chosen = std::span(kept).first(chosen_sequences);
  const std::span rejected = std::span(kept).subspan(chosen_sequences);
  const SampleSize whole = size_of(pair);
  const bool is_truncated = size_of(kept).tokens < whole.tokens;
  const bool has_targets = size_of(chosen).targets > 0 && size_of(rejected).targets > 0;
  const bool is_usable = has_targets && (!is_truncated || options_.too_long == TooLong::kCut);
  const bool is_equal = is_usable && std::ranges::equal(chosen, rejected, have_equal_tokens);
  const bool stays = is_usable && !is_equal;
  if (stays) writer_.add(kept, chosen_sequences);
  if (is_equal) ++provenance_.equal_pairs;
  if (!is_truncated) {
    provenance_.untrained += has_targets ? 0 : whole.sequences;
    return;
  }
  const SampleSize written = stays ? size_of(kept) : SampleSize();
  LeftOut& left_out = provenance_.left_out;
  (stays ? left_out.truncated_samples : left_out.dropped_samples) += whole.sequences;
  left_out.tokens += whole.tokens - written.tokens;
  left_out.target_tokens += whole.targets - written.targets;
}

void LengthFitter::end_source() {
  packer_.flush();
  provenance_.source_ends.push_back(writer_.samples());
}

void LengthFitter::write(std::span<const Sequence> sample) {
  for (const Sequence& sequence : sample) {
    if (sequence.target_count() == 0) ++provenance_.untrained;
    if (options_.packing) packer_.add(sequence);
  }
  if (!options_.packing) writer_.add(sample);
}

void LengthFitter::finish() {
  const int64_t limit = options_.max_length;
  if (const std::optional<std::string> records = provenance_.describe_longer_than(limit);
      records && options_.too_long == TooLong::kRefuse) {
    if (options_.prompts)
      throw InputError("{}. Raise --seq-len, or leave such prompts out with --too-long drop",
                       *records);
    throw InputError(
        "{}. That is past the model's context. --seq-len {} or --too-long cut truncates such "
        "records, and --too-long drop leaves them out{}",
        *records, limit,
        options_.may_be_longer ? formatted("; --seq-len {} trains on them in full anyway",
                                           provenance_.longest.front().tokens)
                               : "");
  }
  writer_.finish(provenance_);
}

}  // namespace zerotrain
