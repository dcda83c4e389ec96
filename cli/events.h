// For the Python module, which runs this program with ZEROTRAIN_EVENTS set. An event is a line of
// standard output: a record separator, which no text of a user's can hold there, and JSON.
#pragma once

#include <nlohmann/json.hpp>

namespace zerotrain::cli {

bool has_listener();

// Does nothing without a listener.
void send_event(const char* kind, const nlohmann::json& value);

// If the listener dies, this process is told to end as by SIGTERM.
void end_with_listener();

}  // namespace zerotrain::cli
