#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "text/chat/exchange.h"

namespace zerotrain {

// Rendering each turn's whole history takes time quadratic in the number of turns. So if the
// template leaves earlier turns unchanged, a turn is rendered with only its neighbours, and then
// located in one rendering of the whole chat.
class KeptHistory {
 public:
  struct Place {
    size_t prompt_size;
    Answer answer;
  };

  // Throws InputError if the template refuses the whole chat.
  explicit KeptHistory(const ChatWriter& writer);

  std::string_view text() const { return whole_.text; }

  // Whether the whole chat's rendering starts with the exchange's prompt and answer.
  bool has(const Exchange& exchange) const;

  // Returns nothing unless the turn is rendered the same among its neighbours as in the whole chat,
  // and stays so when the chat goes on. Only numbers may differ, since templates count turns and
  // tool calls.
  std::optional<Place> find(size_t turn) const;

 private:
  std::vector<size_t> neighbours_before(size_t turn) const;
  bool stays_when_continued(std::vector<size_t> places, const Exchange& exchange) const;

  const ChatWriter& writer_;
  jinja::Rendering whole_;
  std::vector<size_t> last_question_;  // for each turn, the user's turn before it, or 0
};

}  // namespace zerotrain
