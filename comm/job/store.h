// The key-value store through which ranks find each other: one of LibTorch's, behind a header that
// is quick to compile.
#pragma once

#include <c10/util/intrusive_ptr.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/job/network.h"

namespace c10d {
class Store;
}

namespace zerotrain {

// Time limits, in seconds.
struct TimeLimits {
  double arrival = 600;   // for all ranks to meet
  double progress = 600;  // for ranks to wait while none of them gets any further
  double silence = 6;     // for another host to be heard from
};

// A handle to a connection. Its calls do not wait for other ranks; they throw PeerError if the
// server is gone or silent. Safe from several threads.
class Store {
 public:
  // Waits for the server to come up, and calls `poll` meanwhile. Throws Error on a timeout.
  static Store connect(
      const Address& given, const TimeLimits& limits = {},
      const std::function<void()>& poll = [] {});
  // Starts a server, and connects to it. Port 0 takes a free one.
  static Store serve(const Address& address, const TimeLimits& limits = {});
  static Store adopt(const c10::intrusive_ptr<c10d::Store>& store, const TimeLimits& limits);

  // The same connection, with keys that no other scope sees.
  Store scoped(const std::string& scope) const { return {connection_, prefix_ + scope + "/"}; }
  // The server's address. Its host is empty for a store that is not reached over TCP.
  const Address& address() const;

  void set(const std::string& key, const std::string& value) const;
  // Returns the value that the key ends up with.
  std::string set_if_absent(const std::string& key, const std::string& value) const;
  std::optional<std::string> find(const std::string& key) const;
  // Gets the values in one request. All the keys must exist.
  std::vector<std::string> get_all(std::vector<std::string> keys) const;
  // Returns the counter's new value.
  int64_t add(const std::string& key, int64_t amount) const;
  void erase(const std::string& key) const;

  // The store for LibTorch's own rendezvous, which blocks, and so gets a connection of its own.
  c10::intrusive_ptr<c10d::Store> native() const;

 private:
  class Connection;
  Store(std::shared_ptr<Connection> connection, std::string prefix)
      : connection_(std::move(connection)), prefix_(std::move(prefix)) {}

  std::shared_ptr<Connection> connection_;
  std::string prefix_;
};

// Polls quickly at first, since ranks mostly arrive together. Returns false if the time runs out.
bool poll_until(const std::function<bool()>& condition, double seconds = 1e9);

}  // namespace zerotrain
