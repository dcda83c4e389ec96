#include "comm/job/network.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>

#include "core/error.h"

namespace zerotrain {
namespace {

using Resolved = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Resolved resolve(const Address& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status =
          ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found))
    throw InputError("cannot resolve the master address {}: {}", address.host,
                     gai_strerror(status));
  return {found, freeaddrinfo};
}

Address local_end_of(const Descriptor& socket) {
  sockaddr_storage bound{};
  socklen_t size = sizeof bound;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound), &size);
  ::getnameinfo(reinterpret_cast<sockaddr*>(&bound), size, host.data(), host.size(), port.data(),
                port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), parse_count(port.data()).value_or(0)};
}

// Only an address of this host can be bound.
bool is_own(const Address& address) {
  const Resolved found = resolve({address.host, 0});
  const Descriptor probe(::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return ::bind(probe.get(), found->ai_addr, found->ai_addrlen) == 0;
}

std::string numeric_host(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  ::getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return host.data();
}

// The addresses that a name may stand for. Many hosts resolve their own name to loopback, while
// other hosts resolve it to something else. Such a name stands for one of this host's network
// addresses.
std::vector<std::string> meanings_of(const Address& address) {
  const Resolved found = resolve(address);
  for (const addrinfo* each = found.get(); each != nullptr; each = each->ai_next) {
    const Address numeric{numeric_host(each->ai_addr, each->ai_addrlen)};
    if (address.is_loopback() || !numeric.is_loopback()) return {address.host};
  }
  ifaddrs* interfaces = nullptr;
  ::getifaddrs(&interfaces);
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(interfaces, freeifaddrs);
  std::vector<std::string> hosts;
  for (const ifaddrs* each = interfaces; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr != nullptr && each->ifa_addr->sa_family == AF_INET &&
        (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING)
      hosts.push_back(numeric_host(each->ifa_addr, sizeof(sockaddr_in)));
  }
  return hosts.empty() ? std::vector{address.host} : hosts;
}

}  // namespace

Address as_others_see(const Address& address) {
  try {
    const std::vector<std::string> hosts = meanings_of(address);
    return hosts.size() == 1 ? Address{hosts[0], address.port} : address;
  } catch (const InputError&) {  // the name server may not know the name yet
    return address;
  }
}

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

Descriptor listen_on(Address& address) {
  if (!is_own(address)) {
    throw InputError(
        "the master address {} does not belong to {}, which has rank 0. Give an address of that "
        "host",
        address.host, host_name());
  }
  const std::vector<std::string> hosts = meanings_of(address);
  if (hosts.size() > 1) {
    throw InputError(
        "the master address {} resolves to loopback on this host, which has several networks. Give "
        "all hosts the --master-addr at which they reach this host: {}",
        address.host, alternatives(hosts));
  }
  address.host = hosts[0];
  const Resolved found = resolve(address);
  Descriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int enable = 1;
  if (!socket.valid() ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &enable, sizeof enable) != 0 ||
      ::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    throw Error("cannot listen on {} port {}: {}. Choose another --master-port", address.host,
                address.port, system_error_text());
  }
  address.port = local_end_of(socket).port;
  return socket;
}

// Connecting a datagram socket chooses the route, and sends nothing.
std::optional<std::string> own_address_towards(const Address& peer) {
  const Resolved found = resolve(peer);
  const Descriptor socket(::socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (::connect(socket.get(), found->ai_addr, found->ai_addrlen) != 0) return std::nullopt;
  const Address own = local_end_of(socket);
  return own.is_loopback() ? std::nullopt : std::optional(own.host);
}

// The name is held by a socket in the abstract namespace, which never listens.
Descriptor claim_name(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  Descriptor socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const bool taken =
      ::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 &&
      errno == EADDRINUSE;
  return taken ? Descriptor() : std::move(socket);
}

}  // namespace zerotrain
