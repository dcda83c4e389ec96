#include "data/provenance.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace zerotrain {
namespace {

constexpr size_t kMostNamed = 8;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

template <class Value>
std::optional<Value> unless_null(const Json& value) {
  return value.is_null() ? std::nullopt : std::optional(value.get<Value>());
}

}  // namespace

void Provenance::add_whole(LongRecord record) {
  ++whole_lengths[record.tokens];
  const auto place =
      std::ranges::upper_bound(longest, record.tokens, std::greater(), &LongRecord::tokens);
  longest.insert(place, std::move(record));
  if (longest.size() > kMostNamed) longest.pop_back();
}

std::optional<std::string> Provenance::describe_longer_than(int64_t length) const {
  int64_t count = 0;
  for (const auto& [tokens, records_so_long] : whole_lengths)
    count += tokens > length ? records_so_long : 0;
  if (count == 0) return std::nullopt;
  std::vector<std::string> places;
  for (const auto& [file, line, tokens] : longest) {
    if (tokens > length) places.push_back(formatted("{}, line {} ({})", file, line, tokens));
  }
  if (count > std::ssize(places))
    places.push_back(formatted("and {} more", count - std::ssize(places)));
  return formatted("{} {} more than {} tokens: {}", counted(count, "record"),
                   count == 1 ? "has" : "have", length, join(places, "; "));
}

void to_json(Json& json, const LeftOut& left_out) {
  json = {{"cut_samples", left_out.truncated_samples},
          {"dropped_samples", left_out.dropped_samples},
          {"tokens", left_out.tokens},
          {"target_tokens", left_out.target_tokens}};
}

void to_json(Json& json, const Provenance& provenance) {
  json = {{"records", provenance.records},
          {"skipped_records", provenance.skipped_records},
          {"warnings", provenance.warnings},
          {"lengths", provenance.lengths},
          {"whole_lengths", provenance.whole_lengths},
          {"longest", Json::array()},
          {"has_text", provenance.has_text},
          {"left_out", provenance.left_out},
          {"end_of_turn", or_null(provenance.end_of_turn)},
          {"end_of_call", or_null(provenance.end_of_tool_call)},
          {"untrained", provenance.untrained},
          {"closed_chats", provenance.closed_chats},
          {"equal_pairs", provenance.equal_pairs},
          {"clock", or_null(provenance.clock)},
          {"source_ends", provenance.source_ends},
          {"has_chats", provenance.has_chats},
          {"columns", provenance.columns}};
  for (const auto& [file, line, tokens] : provenance.longest)
    json["longest"].push_back({file, line, tokens});
}

void from_json(const Json& json, Provenance& provenance) {
  const Json& left_out = json.at("left_out");
  provenance = {.records = json.at("records"),
                .skipped_records = json.at("skipped_records"),
                .warnings = json.at("warnings"),
                .lengths = json.at("lengths"),
                .whole_lengths = json.at("whole_lengths"),
                .has_text = json.at("has_text"),
                .left_out = {left_out.at("cut_samples"), left_out.at("dropped_samples"),
                             left_out.at("tokens"), left_out.at("target_tokens")},
                .end_of_turn = unless_null<int32_t>(json.at("end_of_turn")),
                .end_of_tool_call = unless_null<int32_t>(json.at("end_of_call")),
                .untrained = json.at("untrained"),
                .closed_chats = json.at("closed_chats"),
                .equal_pairs = json.at("equal_pairs"),
                .clock = unless_null<int64_t>(json.at("clock")),
                .source_ends = json.at("source_ends"),
                .has_chats = json.at("has_chats"),
                .columns = json.at("columns")};
  for (const Json& record : json.at("longest"))
    provenance.longest.push_back({record.at(0), record.at(1), record.at(2)});
}

}  // namespace zerotrain
