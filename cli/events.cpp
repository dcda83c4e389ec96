#include "events.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "zerotrain/world.h"

namespace zerotrain::cli {

bool has_listener() { return std::getenv("ZEROTRAIN_EVENTS") != nullptr; }

void send_event(const char* kind, const nlohmann::json& value) {
  if (!has_listener()) return;
  const std::string line = formatted(
      "\x1e{}\n",
      nlohmann::json{kind, value}.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  std::fwrite(line.data(), 1, line.size(), stdout);
  std::fflush(stdout);
}

void end_with_listener() {
  if (!has_listener() || is_launched_rank()) return;
  ::prctl(PR_SET_PDEATHSIG, SIGTERM);
  // The listener may have died before the prctl call.
  pollfd output{.fd = STDOUT_FILENO};
  if (::poll(&output, 1, 0) > 0) std::raise(SIGTERM);
}

}  // namespace zerotrain::cli
