#include "comm/job/store.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <condition_variable>
#include <deque>
#include <future>

#include "core/error.h"
#include "device/timeline.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;
using Native = c10::intrusive_ptr<c10d::Store>;

constexpr const char* kPrefix = "zerotrain/";

std::vector<uint8_t> bytes_of(const std::string& text) { return {text.begin(), text.end()}; }

std::string text_of(const std::vector<uint8_t>& bytes) { return {bytes.begin(), bytes.end()}; }

struct Requests {
  std::mutex mutex;
  std::condition_variable_any wake;
  std::deque<std::function<void(Native&)>> queue;  // guarded by mutex
};

void serve_requests(const std::stop_token& stop, const std::shared_ptr<Requests>& requests) {
  Native store;
  for (std::unique_lock lock(requests->mutex);
       requests->wake.wait(lock, stop, [&] { return !requests->queue.empty(); });) {
    const auto request = std::move(requests->queue.front());
    requests->queue.pop_front();
    lock.unlock();
    request(store);
    lock.lock();
  }
}

}  // namespace

// LibTorch's calls block for as long as the network is down. So requests run on a thread that can
// be abandoned, and must capture by value.
class Store::Connection {
 public:
  // On loopback, a server that dies closes the connection, so a silent server is only slow.
  Connection(Address address, const TimeLimits& limits)
      : address_(std::move(address)),
        patience_(address_.host.empty() || address_.is_loopback() ? limits.progress
                                                                  : limits.silence) {}

  ~Connection() {
    worker_.request_stop();
    if (silent_) worker_.detach();
  }

  const Address& address() const { return address_; }

  template <class Call>
  auto call(Call request, std::optional<double> patience = std::nullopt) {
    using Task = std::packaged_task<std::invoke_result_t<Call, Native&>(Native&)>;
    const auto task = std::make_shared<Task>(std::move(request));
    auto result = task->get_future();
    {
      const std::scoped_lock lock(requests_->mutex);
      requests_->queue.emplace_back([task](Native& store) { (*task)(store); });
    }
    requests_->wake.notify_one();
    // The timeout counts waits and not clock time, so time in which this process was stopped is
    // left out.
    for (int turns = 0; !silent_ && result.wait_for(100ms) != std::future_status::ready;) {
      if (++turns > 10 * patience.value_or(patience_)) silent_ = true;
    }
    if (silent_)
      throw lost(formatted(
          "it has not answered for {}. The network is cut, or that host is down or stopped",
          human_seconds(patience.value_or(patience_))));
    try {
      return result.get();
    } catch (const c10::Error&) {
      throw lost(
          "the connection was closed. The process that served it, a launcher or rank 0, has died");
    }
  }

 private:
  PeerError lost(const std::string& reason) const {
    return PeerError(
        "lost contact with the job's store{}: {}",
        address_.host.empty() ? "" : formatted(" at {} port {}", address_.host, address_.port),
        reason);
  }

  Address address_;
  double patience_;
  std::atomic<bool> silent_ = false;
  std::shared_ptr<Requests> requests_ = std::make_shared<Requests>();
  std::jthread worker_{serve_requests, requests_};
};

// Connects in short attempts, since the pauses between LibTorch's own retries grow to a minute.
Store Store::connect(const Address& given, const TimeLimits& limits,
                     const std::function<void()>& poll) {
  const Address address = as_others_see(given);
  const c10d::TCPStoreOptions options{
      .port = static_cast<uint16_t>(address.port), .waitWorkers = false, .timeout = 300ms};
  std::shared_ptr<Connection> connection;
  const auto try_once = [&] {
    poll();
    connection = std::make_shared<Connection>(address, limits);
    try {
      connection->call(
          [=](Native& store) {
            store = c10::make_intrusive<c10d::TCPStore>(address.host, options);
            store->setTimeout(1h);
          },
          std::min(limits.arrival, 30.0));
      return true;
    } catch (const PeerError&) {
      return false;
    }
  };
  if (poll_until(try_once, limits.arrival)) return {connection, kPrefix};
  throw Error(
      "rank 0 did not arrive: nothing answered at {} port {} within {} (--join-timeout). No step "
      "ran. Check that its host has started, and the master address and port",
      address.host, address.port, human_seconds(limits.arrival));
}

Store Store::serve(const Address& address, const TimeLimits& limits) {
  Address bound = address;
  Descriptor socket = listen_on(bound);
  const c10d::TCPStoreOptions options{.port = static_cast<uint16_t>(bound.port),
                                      .isServer = true,
                                      .waitWorkers = false,
                                      .masterListenFd = socket.release()};
  const auto connection = std::make_shared<Connection>(bound, limits);
  connection->call(
      [=](Native& store) { store = c10::make_intrusive<c10d::TCPStore>(bound.host, options); },
      limits.arrival);
  return {connection, kPrefix};
}

// Uses a clone of the store, since the calling program may block on the original.
Store Store::adopt(const Native& store, const TimeLimits& limits) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  const Native plain = prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
  const auto* tcp = dynamic_cast<const c10d::TCPStore*>(plain.get());
  const auto connection = std::make_shared<Connection>(
      tcp != nullptr ? Address{tcp->getHost(), tcp->getPort()} : Address(), limits);
  connection->call([store](Native& own) { own = store->clone(); }, limits.arrival);
  return {connection, kPrefix};
}

const Address& Store::address() const { return connection_->address(); }

void Store::set(const std::string& key, const std::string& value) const {
  connection_->call(
      [key = prefix_ + key, value](Native& store) { store->set(key, bytes_of(value)); });
}

std::string Store::set_if_absent(const std::string& key, const std::string& value) const {
  return connection_->call([key = prefix_ + key, value](Native& store) {
    return text_of(store->compareSet(key, std::vector<uint8_t>{}, bytes_of(value)));
  });
}

std::optional<std::string> Store::find(const std::string& key) const {
  return connection_->call([key = prefix_ + key](Native& store) {
    return store->check({key}) ? std::optional(text_of(store->get(key))) : std::nullopt;
  });
}

std::vector<std::string> Store::get_all(std::vector<std::string> keys) const {
  for (std::string& key : keys) key.insert(0, prefix_);
  std::ranges::transform(connection_->call([keys](Native& store) { return store->multiGet(keys); }),
                         keys.begin(), text_of);
  return keys;
}

int64_t Store::add(const std::string& key, int64_t amount) const {
  return connection_->call(
      [key = prefix_ + key, amount](Native& store) { return store->add(key, amount); });
}

void Store::erase(const std::string& key) const {
  connection_->call([key = prefix_ + key](Native& store) { store->deleteKey(key); });
}

Native Store::native() const {
  Native clone = connection_->call([](Native& store) { return store->clone(); });
  clone->setTimeout(1h);
  return c10::make_intrusive<c10d::PrefixStore>(prefix_, std::move(clone));
}

bool poll_until(const std::function<bool()>& condition, double seconds) {
  const double start = seconds_now();
  for (auto pause = 100us; !condition(); pause = std::min<decltype(pause)>(pause * 2, 10ms)) {
    if (seconds_now() - start > seconds) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

}  // namespace zerotrain
