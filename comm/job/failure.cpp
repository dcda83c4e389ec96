#include "comm/job/failure.h"

#include <c10/util/Exception.h>

#include "core/error.h"

namespace zerotrain {
namespace {

template <class... Kinds>
bool is_one_of(const std::exception& error) {
  return ((dynamic_cast<const Kinds*>(&error) != nullptr) || ...);
}

// The text has a digit for the exit status, a digit for `lasting`, and then the message.
Failure decode(const std::string& text) {
  return {text.at(0) - '0', text.substr(2), text.at(1) == '1'};
}

}  // namespace

Failure Failure::from(const std::exception& error) {
  Failure failure{.message = error.what()};
  if (const auto* from_libtorch = dynamic_cast<const c10::Error*>(&error))
    failure.message = from_libtorch->what_without_backtrace();
  if (is_one_of<InputError>(error)) failure.exit_status = 2;
  if (is_one_of<CapacityError, c10::OutOfMemoryError, std::bad_alloc>(error))
    failure.exit_status = 3;
  failure.lasting = failure.exit_status != 1 || is_one_of<Interrupted, DivergenceError>(error);
  return failure;
}

Failure Failure::post(const Store& store, const Failure& failure) {
  return decode(store.set_if_absent(
      "failure", formatted("{}{:d}{}", failure.exit_status, failure.lasting, failure.message)));
}

std::optional<Failure> Failure::posted(const Store& store) {
  const std::optional<std::string> text = store.find("failure");
  return text ? std::optional(decode(*text)) : std::nullopt;
}

}  // namespace zerotrain
