#include "comm/store.h"

#include <netdb.h>
#include <sys/socket.h>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "core/error.h"
#include "core/file.h"

namespace zerotrain {
namespace {

// TCPStore would listen on every interface, so we bind the socket for it.
Descriptor listen_on(const Address& address) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int status = ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(),
                                       &hints, &found)) {
    throw InputError("cannot resolve the master address {}: {}", address.host,
                     gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  Descriptor socket(::socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int enable = 1;
  if (!socket.valid() ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &enable, sizeof enable) != 0 ||
      ::bind(socket.get(), found->ai_addr, found->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    throw Error("cannot listen on {} port {}: {}. Choose another master port", address.host,
                address.port, system_error_text());
  }
  return socket;
}

int port_of(const Descriptor& socket) {
  sockaddr_storage bound{};
  socklen_t size = sizeof bound;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound), &size);
  // IPv4 and IPv6 addresses keep the port in the same place.
  return ntohs(reinterpret_cast<const sockaddr_in&>(bound).sin_port);
}

std::vector<uint8_t> bytes_of(const std::string& text) { return {text.begin(), text.end()}; }

std::string text_of(const std::vector<uint8_t>& bytes) { return {bytes.begin(), bytes.end()}; }

}  // namespace

struct Store::Connection {
  Connection(Address where, const std::string& scope, c10d::TCPStoreOptions options)
      : address(std::move(where)) {
    options.port = static_cast<uint16_t>(address.port);
    options.waitWorkers = false;
    store = guarded([&] {
      return c10::make_intrusive<c10d::PrefixStore>(
          "zerotrain/" + scope, c10::make_intrusive<c10d::TCPStore>(address.host, options));
    });
  }

  template <class Call>
  std::invoke_result_t<Call> guarded(const Call& call) const {
    try {
      return call();
    } catch (const c10::Error& error) {
      throw PeerError("no connection to the job's store at {} port {}: {}", address.host,
                      address.port, error.what_without_backtrace());
    }
  }

  Address address;
  c10::intrusive_ptr<c10d::Store> store;
};

Store Store::connect(const Address& address, const std::string& scope) {
  return Store(std::make_shared<Connection>(address, scope, c10d::TCPStoreOptions{}));
}

Store Store::serve(const Address& address, const std::string& scope) {
  Descriptor socket = listen_on(address);
  const Address bound{address.host, port_of(socket)};
  return Store(std::make_shared<Connection>(
      bound, scope, c10d::TCPStoreOptions{.isServer = true, .masterListenFd = socket.release()}));
}

const Address& Store::address() const { return connection_->address; }

void Store::set(const std::string& key, const std::string& value) const {
  connection_->guarded([&] { connection_->store->set(key, bytes_of(value)); });
}

std::string Store::set_if_absent(const std::string& key, const std::string& value) const {
  return connection_->guarded([&] {
    return text_of(connection_->store->compareSet(key, std::vector<uint8_t>{}, bytes_of(value)));
  });
}

std::optional<std::string> Store::find(const std::string& key) const {
  return connection_->guarded([&]() -> std::optional<std::string> {
    if (!connection_->store->check({key})) return std::nullopt;
    return text_of(connection_->store->get(key));
  });
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  return connection_->guarded([&] { return connection_->store->add(key, amount); });
}

void Store::erase(const std::string& key) const {
  connection_->guarded([&] { connection_->store->deleteKey(key); });
}

c10::intrusive_ptr<c10d::Store> Store::native(const std::string& prefix) const {
  return c10::make_intrusive<c10d::PrefixStore>(prefix, connection_->store);
}

}  // namespace zerotrain
