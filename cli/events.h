// Events for a listener: the Python module, which runs this program with ZEROTRAIN_EVENTS set. An
// event is a line of standard output, made of a record separator and JSON. A user's text cannot
// imitate one, since the console escapes that separator.
#pragma once

#include <nlohmann/json.hpp>

namespace zerotrain::cli {

bool has_listener();

// Sends an event to the listener, if there is one.
void send_event(const char* kind, const nlohmann::json& value);

// Arranges for this process to get SIGTERM if the listener dies.
void end_with_listener();

}  // namespace zerotrain::cli
