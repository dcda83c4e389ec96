#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "text/chat/exchange.h"

namespace zerotrain {

// Rendering each turn's whole history takes time in the square of the turns. So where the template
// keeps its history, a turn is rendered with only its neighbours, and then found in one rendering
// of the whole chat.
class KeptHistory {
 public:
  struct Place {
    size_t prompt_size;
    Answer answer;
  };

  // Throws InputError if the template refuses the whole chat.
  explicit KeptHistory(const ChatWriter& writer);

  std::string_view text() const { return whole_.text; }

  // Whether the whole chat starts with it.
  bool has(const Exchange& exchange) const;

  // Nothing unless the turn is written the same among its neighbours as in the whole, and stays so
  // when the chat goes on. Only numbers may differ, since templates count turns and calls.
  std::optional<Place> find(size_t turn) const;

 private:
  std::vector<size_t> neighbours_before(size_t turn) const;
  bool stays_when_continued(std::vector<size_t> places, const Exchange& exchange) const;

  const ChatWriter& writer_;
  jinja::Rendering whole_;
  std::vector<size_t> last_question_;  // before each turn; 0 if there is none
};

}  // namespace zerotrain
