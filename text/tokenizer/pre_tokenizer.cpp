#include "text/tokenizer/pre_tokenizer.h"

#include <array>

#include "text/unicode.h"

namespace zerotrain {
namespace {

constexpr const char* kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// Calls visit(segment, whether it is a match) for the matches and the text between them, in order.
template <class Visit>
void for_each_segment(const TextPattern& pattern, std::string_view text, const Visit& visit) {
  int64_t done = 0;
  while (const std::optional<Range> match = pattern.find(text, done)) {
    if (match->begin > done) visit(Range{done, match->begin}, false);
    visit(*match, true);
    done = match->end;
  }
  if (done < std::ssize(text)) visit(Range{done, std::ssize(text)}, false);
}

}  // namespace

PreTokenizer::PreTokenizer(const Json& description) {
  for (const Json& step : steps_of(description, "pretokenizers")) {
    if (byte_level_)
      throw InputError("zerotrain does not implement a pre_tokenizer after ByteLevel");
    steps_.push_back(read_step(step));
  }
}

PreTokenizer::Behavior PreTokenizer::behavior_in(const Json& description) {
  constexpr std::array kNames = {"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext",
                                 "Contiguous"};
  const std::string name = description.value("behavior", "Isolated");
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end())
    throw InputError("a pre_tokenizer has the unknown behavior {}", excerpt(name));
  return static_cast<Behavior>(found - kNames.begin());
}

PreTokenizer::Step PreTokenizer::read_step(const Json& description) {
  const std::string type = description.at("type");
  if (type == "Split")
    return {TextPattern(description.at("pattern")), behavior_in(description),
            description.value("invert", false)};
  if (type == "Digits")
    return {TextPattern::regex(description.value("individual_digits", false) ? R"(\p{N})"
                                                                             : R"(\p{N}+)")};
  if (type == "Punctuation")
    return {TextPattern::regex(R"([\p{P}$+<=>^`|~])"), behavior_in(description)};
  if (type == "WhitespaceSplit") return {TextPattern::regex(R"(\s+)"), Behavior::kRemoved};
  if (type == "ByteLevel") {
    byte_level_ = true;
    Step step{.prefix = description.value("add_prefix_space", true) ? " " : ""};
    if (description.value("use_regex", true)) step.pattern = TextPattern::regex(kGpt2Words);
    return step;
  }
  if (type == "Metaspace") {
    const std::string mark = description.at("replacement");
    if (mark.empty() || mark.size() != character_size(mark[0]))
      throw InputError("Metaspace's replacement must be one character, not {}", excerpt(mark));
    const std::string scheme = description.value(
        "prepend_scheme", description.value("add_prefix_space", true) ? "always" : "never");
    Step step{.behavior = Behavior::kMergedWithNext,
              .space = mark,
              .prefix = scheme == "never" ? "" : mark,
              .prefix_start_only = scheme == "first"};
    if (description.value("split", true)) step.pattern = TextPattern::literal(mark);
    return step;
  }
  throw InputError("zerotrain does not implement the pre_tokenizer {}", excerpt(type));
}

void PreTokenizer::split_from(size_t index, std::string_view text, TextPlace place,
                              const WordSink& sink) const {
  if (text.empty()) return;
  if (index == steps_.size()) return sink(text);

  const Step& step = steps_[index];
  std::string rewritten;
  if (!step.space.empty()) text = rewritten = replace_all(text, " ", step.space);
  if (!text.starts_with(step.prefix) &&
      (place == TextPlace::kStart || (place == TextPlace::kAfterSplit && !step.prefix_start_only)))
    text = rewritten = step.prefix + std::string(text);
  if (!step.pattern) return split_from(index + 1, text, place, sink);

  Range piece;
  bool after_match = false;
  const auto end_piece = [&] {
    split_from(index + 1, text.substr(piece.begin, piece.size()),
               piece.begin == 0 ? place : TextPlace::kAfterSplit, sink);
  };
  for_each_segment(*step.pattern, text, [&](Range segment, bool found) {
    const bool match = found != step.invert;
    const bool joins = (step.behavior == Behavior::kMergedWithPrevious && match && !after_match) ||
                       (step.behavior == Behavior::kMergedWithNext && !match && after_match) ||
                       (step.behavior == Behavior::kContiguous && match == after_match);
    if (!joins) {
      end_piece();
      piece.begin = match && step.behavior == Behavior::kRemoved ? segment.end : segment.begin;
    }
    piece.end = segment.end;
    after_match = match;
  });
  end_piece();
}

}  // namespace zerotrain
