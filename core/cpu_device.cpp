#include <ATen/Parallel.h>
#include <omp.h>
#include <sys/mman.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "core/device.h"
#include "core/random.h"

namespace zerotrain {
namespace {

class CpuEvent final : public Event {
 public:
  CpuEvent(const Stream& stream, std::future<void> done) : Event(stream), done_(std::move(done)) {}
  void wait() const override { done_.get(); }

 private:
  std::shared_future<void> done_;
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
  explicit InlineStream(RandomPauses pauses) : pauses_(pauses) {}

 private:
  // No event is needed: whatever is submitted later comes after this work.
  EventPtr enqueue(std::vector<EventPtr> after, Work work) override {
    for (const EventPtr& event : after) event->wait();
    pauses_.pause();
    work();
    return finished_;
  }

  struct FinishedEvent final : Event {
    using Event::Event;
    void wait() const override {}
  };

  RandomPauses pauses_;
  EventPtr finished_ = std::make_shared<FinishedEvent>(*this);
};

class WorkerStream final : public Stream {
 public:
  explicit WorkerStream(RandomPauses pauses)
      : pauses_(pauses), worker_([this](const std::stop_token& stop) { serve(stop); }) {}

 private:
  struct Task {
    std::vector<EventPtr> after;
    Work work;
    std::promise<void> done;
  };

  EventPtr enqueue(std::vector<EventPtr> after, Work work) override {
    Task task{std::move(after), std::move(work)};
    auto event = std::make_shared<CpuEvent>(*this, task.done.get_future());
    {
      const std::scoped_lock lock(mutex_);
      tasks_.push_back(std::move(task));
    }
    wake_.notify_one();
    return event;
  }

  // Empty once the stream is closing and has no work left.
  std::optional<Task> next_task(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!wake_.wait(lock, stop, [&] { return !tasks_.empty(); })) return std::nullopt;
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  void serve(const std::stop_token& stop) {
    // The rank's thread pool belongs to compute. LibTorch sizes a thread's pool on first use, so
    // that must come before our setting.
    at::get_num_threads();
    omp_set_num_threads(1);

    std::exception_ptr failure;  // once work has failed, all that follows it fails alike
    while (std::optional<Task> task = next_task(stop)) {
      try {
        if (failure) std::rethrow_exception(failure);
        for (const EventPtr& event : task->after) event->wait();
        pauses_.pause();
        std::exchange(task->work, nullptr)();
        task->done.set_value();
      } catch (...) {
        failure = std::current_exception();
        task->done.set_exception(failure);
      }
    }
  }

  RandomPauses pauses_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<Task> tasks_;  // guarded by mutex_
  std::jthread worker_;
};

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(std::optional<uint64_t> stress_seed) : stressed_(stress_seed.has_value()) {
    const auto pauses = [&](std::string_view stream) {
      if (!stress_seed) return RandomPauses(std::nullopt);
      return RandomPauses(KeyedRandom(*stress_seed).with(stream));
    };
    compute_ = std::make_unique<InlineStream>(pauses("compute"));
    gather_ = std::make_unique<WorkerStream>(pauses("gather"));
    reduce_ = std::make_unique<WorkerStream>(pauses("reduce"));
    upload_ = std::make_unique<WorkerStream>(pauses("upload"));
    download_ = std::make_unique<WorkerStream>(pauses("download"));
  }

  at::Device aten() const override { return at::kCPU; }
  std::string description() const override { return "CPU"; }
  bool computes_in(DType dtype) const override { return cpu_computes_in(dtype); }
  bool poisons() const override { return stressed_; }

  // Mapped pages are zero and cost nothing until they are touched.
  std::shared_ptr<void> allocate(int64_t bytes, Memory /*memory*/) override {
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) return nullptr;
    ::madvise(data, bytes, MADV_HUGEPAGE);
    return {data, [bytes](void* mapped) { ::munmap(mapped, bytes); }};
  }

 private:
  bool stressed_;
};

}  // namespace

std::unique_ptr<Device> make_cpu_device(std::optional<uint64_t> stress_seed) {
  return std::make_unique<CpuDevice>(stress_seed);
}

bool cpu_computes_in(DType dtype) {
#ifdef __x86_64__
  if (dtype == DType::kBf16) return __builtin_cpu_supports("avx512bf16");
#endif
  return size_of(dtype) > 2;
}

}  // namespace zerotrain
