#pragma once

#include <optional>
#include <string>

#include "core/file.h"

namespace zerotrain {

struct Address {
  std::string host;
  int port = 0;

  // This goes by the text alone, since a host's own name may resolve to loopback on that host only.
  bool is_loopback() const {
    return host == "localhost" || host == "::1" || host.starts_with("127.");
  }
};

std::string host_name();

// Returns `address`, unless it is this host's own name and resolves to loopback here. In that case
// a host with a single network returns its address on that network.
Address as_others_see(const Address& address);

// Listens on `address` alone, and updates it to the host and port that were bound. Port 0 takes a
// free port. Throws Error if the port is taken.
Descriptor listen_on(Address& address);

// This host's address on its route to `peer`, unless that is loopback.
std::optional<std::string> own_address_towards(const Address& peer);

// Holds a name that only one process of the host can have, whatever its user, until the descriptor
// is closed or the process ends. The descriptor is invalid if the name is taken.
Descriptor claim_name(const std::string& name);

}  // namespace zerotrain
