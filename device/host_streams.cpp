#include "device/host_streams.h"

#include <ATen/Parallel.h>
#include <omp.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace zerotrain {
namespace {

Stamp host_stamp() {
  return [time = seconds_now()] { return time; };
}

void wait_on_host(const Event& event) { event.wait(); }

class WorkerEvent final : public Event {
 public:
  using Event::Event;

  void finish(std::exception_ptr failure) {
    {
      const std::scoped_lock lock(mutex_);
      outcome_ = std::move(failure);
    }
    finished_.notify_all();
  }

  void wait() const override {
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [&] { return outcome_.has_value(); });
    if (const std::exception_ptr failure = outcome_.value_or(nullptr))
      std::rethrow_exception(failure);
  }

  bool done() const override {
    const std::scoped_lock lock(mutex_);
    return outcome_.has_value();
  }

 private:
  mutable std::mutex mutex_;
  mutable std::condition_variable finished_;
  std::optional<std::exception_ptr> outcome_;  // guarded by mutex_; null if all went well
};

// The test mode's pauses: mostly none, so that runs stay quick, and now and then one that outlasts
// a small block.
class RandomPauses {
 public:
  explicit RandomPauses(std::optional<KeyedRandom> random) : random_(random) {}

  void pause() {
    if (!random_) return;
    const uint64_t bits = random_->bits(count_++);
    if (bits % 8 == 0) std::this_thread::sleep_for(std::chrono::microseconds(bits / 8 % 2000));
  }

 private:
  std::optional<KeyedRandom> random_;
  uint64_t count_ = 0;
};

class InlineStream final : public Stream {
 public:
  InlineStream(Lane lane, std::optional<KeyedRandom> pauses) : Stream(lane), pauses_(pauses) {}

 private:
  // No event is needed: whatever is submitted later comes after this work.
  EventPtr enqueue(Task task) override {
    pauses_.pause();
    task.run(wait_on_host, host_stamp);
    return finished_;
  }

  struct FinishedEvent final : Event {
    using Event::Event;
    void wait() const override {}
    bool done() const override { return true; }
  };

  RandomPauses pauses_;
  EventPtr finished_ = std::make_shared<FinishedEvent>(*this);
};

class WorkerStream final : public Stream {
 public:
  WorkerStream(Lane lane, WorkerOptions options)
      : Stream(lane),
        options_(std::move(options)),
        pauses_(options_.pauses),
        worker_([this](const std::stop_token& stop) { serve(stop); }) {}

 private:
  struct Queued {
    Task task;
    std::shared_ptr<WorkerEvent> done;
  };

  EventPtr enqueue(Task task) override {
    task.work = [this, work = std::move(task.work)] {
      pauses_.pause();
      options_.run ? options_.run(work) : work();
    };
    auto event = std::make_shared<WorkerEvent>(*this);
    {
      const std::scoped_lock lock(mutex_);
      queue_.push_back({std::move(task), event});
    }
    wake_.notify_one();
    return event;
  }

  // Waits for the next task. Returns nothing once the stream is closing and has no work left.
  std::optional<Queued> next(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!wake_.wait(lock, stop, [&] { return !queue_.empty(); })) return std::nullopt;
    Queued queued = std::move(queue_.front());
    queue_.pop_front();
    return queued;
  }

  void serve(const std::stop_token& stop) {
    // LibTorch sizes a thread's pool on first use, so that must come before our setting.
    at::get_num_threads();
    omp_set_num_threads(options_.threads);

    std::exception_ptr failure;
    while (std::optional<Queued> queued = next(stop)) {
      try {
        if (!failure) queued->task.run(wait_on_host, host_stamp);
      } catch (...) {
        failure = std::current_exception();
      }
      queued->done->finish(failure);
    }
  }

  WorkerOptions options_;
  RandomPauses pauses_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Queued> queue_;  // guarded by mutex_
  std::jthread worker_;
};

}  // namespace

std::unique_ptr<Stream> make_inline_stream(Lane lane, std::optional<KeyedRandom> pauses) {
  return std::make_unique<InlineStream>(lane, pauses);
}

std::unique_ptr<Stream> make_worker_stream(Lane lane, WorkerOptions options) {
  return std::make_unique<WorkerStream>(lane, std::move(options));
}

}  // namespace zerotrain
