#include "comm/job.h"

#include <charconv>
#include <chrono>
#include <condition_variable>
#include <sstream>

#include "core/file.h"

namespace zerotrain {
namespace {

using namespace std::chrono_literals;

constexpr auto kWatchdogPeriod = 100ms;
// How long a rank that only saw a symptom waits for the rank that knows the cause.
constexpr auto kTimeToLearnCause = 3s;
constexpr auto kTimeForRanksToLeave = 5s;

std::optional<int> environment_number(const char* name) {
  const std::optional<std::string> text = environment(name);
  if (!text) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), number);
  if (error != std::errc() || *end != '\0' || number < 0) {
    throw InputError("the environment variable {} is \"{}\"; it must be a whole number", name,
                     *text);
  }
  return number;
}

// Polls quickly at first, since ranks mostly arrive together.
template <class Condition>
bool poll_until(const Condition& condition, std::chrono::seconds limit = 24h * 365) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  for (auto pause = 100us; !condition(); pause = std::min<decltype(pause)>(pause * 2, 10ms)) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(pause);
  }
  return true;
}

// Containers on one machine differ.
std::string host_identity() {
  std::error_code ignored;
  return read_text_file("/proc/sys/kernel/random/boot_id") +
         std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string() +
         std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

Failure decode_failure(const std::string& text) {
  std::istringstream fields(text);
  Failure failure;
  fields >> failure.exit_status >> failure.rank;
  failure.message = text.substr(text.find('\n') + 1);
  return failure;
}

}  // namespace

std::optional<Membership> Membership::from_environment() {
  const std::optional<int> rank = environment_number("RANK");
  const std::optional<int> size = environment_number("WORLD_SIZE");
  if (!rank || !size) return std::nullopt;
  if (*rank >= *size) throw InputError("RANK is {}, but WORLD_SIZE is only {}", *rank, *size);
  return Membership{.rank = *rank,
                    .size = *size,
                    .local_rank = environment_number("LOCAL_RANK").value_or(*rank),
                    .local_size = environment_number("LOCAL_WORLD_SIZE").value_or(*size),
                    .store = {environment("MASTER_ADDR").value_or("127.0.0.1"),
                              environment_number("MASTER_PORT").value_or(29500)},
                    .launcher_serves_store = environment("TORCHELASTIC_USE_AGENT_STORE") == "True",
                    .attempt = environment("TORCHELASTIC_RESTART_COUNT").value_or("0")};
}

Failure Failure::from(const std::exception& error, int rank) {
  Failure failure{.message = error.what(), .rank = rank};
  if (const auto* from_libtorch = dynamic_cast<const c10::Error*>(&error)) {
    failure.message = from_libtorch->what_without_backtrace();
  }
  if (dynamic_cast<const InputError*>(&error) != nullptr) failure.exit_status = 2;
  if (dynamic_cast<const CapacityError*>(&error) != nullptr ||
      dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
      dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    failure.exit_status = 3;
  }
  return failure;
}

Failure Failure::post(const Store& store, const Failure& failure) {
  return decode_failure(store.set_if_absent(
      "failure", formatted("{} {}\n{}", failure.exit_status, failure.rank, failure.message)));
}

std::optional<Failure> Failure::posted(const Store& store) {
  const std::optional<std::string> text = store.find("failure");
  return text ? std::optional(decode_failure(*text)) : std::nullopt;
}

Job::Job(Membership membership) : membership_(std::move(membership)) {
  if (size() == 1 && !membership_.launcher_serves_store) return;
  const bool serves = rank() == 0 && !membership_.launcher_serves_store;
  store_ = serves ? Store::serve(membership_.store, membership_.attempt)
                  : Store::connect(membership_.store, membership_.attempt);
  watchdog_ = std::jthread([this](const std::stop_token& stop) { watchdog(stop); });
}

Job::~Job() {
  watchdog_ = {};
  try {
    if (store_ && !membership_.launcher_serves_store) wait_for_ranks_to_leave();
  } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): the server has left already
  }
}

// The store dies with rank 0, and the others may still have to read from it.
void Job::wait_for_ranks_to_leave() const {
  if (rank() != 0) {
    store().add("left", 1);
    return;
  }
  poll_until([&] { return store().add("left", 0) == size() - 1; }, kTimeForRanksToLeave);
}

const Store& Job::store() const {
  if (!store_) throw Error("a job of one rank has no store");
  return *store_;
}

std::vector<std::string> Job::exchange(const std::string& value) {
  return exchange("main", exchanges_++, value);
}

std::vector<std::string> Job::exchange(std::string_view channel, int64_t round,
                                       const std::string& value) const {
  if (size() == 1) return {value};
  const auto key = [&](int64_t of_round, int from) {
    return formatted("{}/{}/{}", channel, of_round, from);
  };
  store().set(key(round, rank()), value);

  std::vector<std::string> values;
  for (int from = 0; from < size(); ++from) {
    poll_until([&] {
      std::optional<std::string> found = store().find(key(round, from));
      if (found) values.push_back(std::move(*found));
      if (!found) cancellation_->check();
      return found.has_value();
    });
  }
  // Everyone has entered this round, so has finished reading the one before.
  if (round > 0) store().erase(key(round - 1, rank()));
  return values;
}

std::vector<int> Job::neighbours() {
  const std::vector<std::string> hosts = exchange(size() == 1 ? "" : host_identity());
  std::vector<int> ranks;
  for (int other = 0; other < size(); ++other) {
    if (hosts[other] == hosts[rank()]) ranks.push_back(other);
  }
  return ranks;
}

void Job::watch(const std::shared_ptr<Transport>& transport) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(transports_, [](const auto& watched) { return watched.expired(); });
  transports_.push_back(transport);
}

std::vector<std::shared_ptr<Transport>> Job::live_transports() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Transport>> live;
  for (const auto& watched : transports_) {
    if (auto transport = watched.lock()) live.push_back(std::move(transport));
  }
  return live;
}

void Job::cancel() {
  cancellation_->cancel();
  for (const auto& transport : live_transports()) transport->abort();
}

void Job::watchdog(const std::stop_token& stop) {
  std::mutex never_contended;
  std::condition_variable_any sleeper;
  std::unique_lock lock(never_contended);
  try {
    while (!Failure::posted(store())) {
      for (const auto& transport : live_transports()) transport->check_health();
      if (sleeper.wait_for(lock, stop, kWatchdogPeriod, [&] { return stop.stop_requested(); }))
        return;
    }
  } catch (const std::exception& error) {
    fail(error);
  }
  cancel();
}

Failure Job::fail(const std::exception& error) {
  Failure failure = Failure::from(error, rank());
  if (store_) {
    // Bad input and too little memory are matters of the whole job, whichever rank finds them.
    const bool of_whole_job =
        failure.exit_status != 1 || dynamic_cast<const Interrupted*>(&error) != nullptr;
    if (!of_whole_job && size() > 1) {
      failure.message = formatted("rank {}: {}", rank(), failure.message);
    }
    try {
      if (dynamic_cast<const PeerError*>(&error) != nullptr) {
        poll_until([&] { return Failure::posted(*store_).has_value(); }, kTimeToLearnCause);
      }
      failure = Failure::post(*store_, failure);
    } catch (const PeerError&) {  // NOLINT(bugprone-empty-catch): then our own error is all we know
    }
  }
  {
    const std::scoped_lock lock(mutex_);
    if (!first_failure_) first_failure_ = failure;
    failure = *first_failure_;
  }
  cancel();
  return failure;
}

}  // namespace zerotrain
