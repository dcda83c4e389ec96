#pragma once

#include <optional>
#include <string>

#include "core/file.h"

namespace zerotrain {

struct Address {
  std::string host;
  int port = 0;

  // By how it is written: a host's own name may resolve to loopback on that host alone.
  bool is_loopback() const {
    return host == "localhost" || host == "::1" || host.starts_with("127.");
  }
};

std::string host_name();

// The same, unless it is this host's own name, means loopback here, and there is one network.
Address as_others_see(const Address& address);

// On that address alone, which it becomes. Port 0 becomes the one that it got. Throws Error for one
// that is taken.
Descriptor listen_on(Address& address);

// This host's address on its route to `peer`, unless that is loopback.
std::optional<std::string> own_address_towards(const Address& peer);

// Holds a name that only one process of the host can have, whatever its user, until it is closed or
// the process ends. Invalid if the name is taken.
Descriptor claim_name(const std::string& name);

}  // namespace zerotrain
