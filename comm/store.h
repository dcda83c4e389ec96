// The key-value store through which ranks find each other: LibTorch's TCPStore, behind a header
// that is quick to compile.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <optional>
#include <string>

namespace c10d {
class Store;
}

namespace zerotrain {

struct Address {
  std::string host;
  int port = 0;
};

// One connection. Its calls do not wait for other ranks; they throw PeerError if the server is
// gone.
class Store {
 public:
  // Waits for the server to come up. Jobs with different `scope`s do not see each other's keys.
  static Store connect(const Address& address, const std::string& scope);
  // Starts a server that listens on `address` only, and connects to it. Port 0 takes a free one.
  static Store serve(const Address& address, const std::string& scope);

  const Address& address() const;

  void set(const std::string& key, const std::string& value) const;
  // Returns the value that the key ends up with.
  std::string set_if_absent(const std::string& key, const std::string& value) const;
  std::optional<std::string> find(const std::string& key) const;
  // Returns the counter's new value.
  int64_t add(const std::string& key, int64_t amount) const;
  void erase(const std::string& key) const;

  // For LibTorch's own rendezvous, under a prefix of its own.
  c10::intrusive_ptr<c10d::Store> native(const std::string& prefix) const;

 private:
  struct Connection;
  explicit Store(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

  std::shared_ptr<Connection> connection_;
};

}  // namespace zerotrain
