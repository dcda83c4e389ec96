#include <gmock/gmock.h>

#include <future>
#include <random>

#include "core/random.h"
#include "device/host_memory.h"
#include "device/memory_tracker.h"
#include "tests/support/errors.h"

namespace zerotrain {
namespace {

// scripts/gpu-check runs these tests on a GPU too.
std::unique_ptr<Device> test_device(uint64_t seed) {
  if (environment("ZEROTRAIN_TEST_DEVICE") == "cuda")
    return make_cuda_device(0, std::make_shared<Cancellation>());
  return make_cpu_device(seed);
}

Log silent_log;

Allocation elements(int64_t count, DType dtype = DType::kFp32, Place place = {}) {
  return {Category::kGatherBuffers, count, dtype, std::move(place)};
}

// Catches any missing wait: a read before its write, or a write over an unfinished read or write.
TEST(Stream, RandomWorkOnManyStreamsEqualsThatWorkInOrder) {
  for (unsigned seed = 0; seed < 3; ++seed) {
    const std::unique_ptr<Device> device = test_device(seed);
    MemoryTracker memory_tracker(*device, silent_log);
    const std::array streams = {&device->compute(), &device->gather(), &device->reduce(),
                                &device->stream(Lane::kUpload)};
    std::array<double, 5> expected{};
    Buffers buffers;
    while (buffers.size() < expected.size())
      buffers.push_back(memory_tracker.allocate(elements(1 << 14, DType::kFp64)));

    std::mt19937 random(seed);
    for (int step = 0; step < 600; ++step) {
      Stream& stream = *streams[random() % streams.size()];
      const size_t to = 1 + random() % 4;
      const size_t from = 1 + (to + random() % 3) % 4;
      if (step % 3 == 0) {
        stream.fill(buffers[to], expected[to] = step);
      } else if (step % 3 == 1) {
        stream.copy(buffers[to], buffers[from]);
        expected[to] = expected[from];
      } else {  // buffer 0 keeps a trace of everything that the others held
        stream.add(buffers[0].slice({0, 100}), buffers[from].slice({100, 200}));
        expected[0] += expected[from];
      }
    }
    for (size_t i = 0; i < buffers.size(); ++i) {
      buffers[i].wait();
      EXPECT_EQ(buffers[i].tensor()[0].item<double>(), expected[i]);
    }
  }
}

TEST(Stream, ACpuSideStreamRunsBesideCompute) {
  const std::unique_ptr<Device> device = make_cpu_device();
  const Buffer buffer = MemoryTracker(*device, silent_log).allocate(elements(1));
  std::promise<void> compute_ran;
  device->gather().submit({}, {.writes = {buffer}}, [&] {
    EXPECT_EQ(compute_ran.get_future().wait_for(std::chrono::seconds(60)),
              std::future_status::ready);
  });
  device->compute().submit({}, {}, [&] { compute_ran.set_value(); });
  buffer.wait();
}

TEST(Stream, AnErrorReachesWhoeverDependsOnTheWork) {
  const std::unique_ptr<Device> device = make_cpu_device();
  MemoryTracker memory_tracker(*device, silent_log);
  const Buffer first = memory_tracker.allocate(elements(1));
  const Buffer second = memory_tracker.allocate(elements(1));
  device->gather().submit({}, {.writes = {first}}, [] { throw Error("no route"); });
  device->reduce().copy(second, first);
  EXPECT_THAT([&] { device->compute().submit({}, {.reads = {second}}, [] { FAIL(); }); },
              testing::ThrowsMessage<Error>(testing::StrEq("no route")));
}

// What would fault on a GPU must fail on a CPU too.
TEST(Stream, TheDeviceAndTheHostCannotComputeInEachOthersMemory) {
  const std::unique_ptr<Device> device = test_device(0);
  MemoryTracker memory_tracker(*device, silent_log);
  EXPECT_THROW(device->compute().fill(
                   memory_tracker.allocate(elements(1, DType::kFp32, {Memory::kHost})), 1),
               Error);
  EXPECT_THROW(device->stream(Lane::kHost).fill(memory_tracker.allocate(elements(1)), 1), Error);
}

// Catches a write that spoils its neighbours in a block of the disk, and a read ahead of its write.
TEST(Stream, AnyRangeOfAFileKeepsWhatWasCopiedThere) {
  constexpr int64_t kCount = 700'001;
  const Path folder = Path(testing::TempDir()) / formatted("zerotrain-swap-{}", getpid());
  const std::unique_ptr<Device> device = test_device(0);
  MemoryTracker memory_tracker(*device, silent_log);
  const Buffer file =
      memory_tracker.allocate(elements(kCount, DType::kFp32, {Memory::kDisk, true, folder}));
  const Buffer host = memory_tracker.allocate(elements(kCount, DType::kFp32, {Memory::kHost}));
  EXPECT_TRUE(remove(folder));  // so it holds no file that a crash would leave
  std::vector<float> expected(kCount);
  uint64_t draws = 0;
  const auto between = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(KeyedRandom(0).bits(draws++) % (most - least + 1));
  };
  for (int step = 1; step <= 40; ++step) {
    const int64_t begin = step % 4 == 0 ? 1024 * between(0, 9) : between(0, kCount - 1);
    const Range range{begin,
                      between(begin + 1, step % 3 == 0 ? std::min(begin + 50, kCount) : kCount)};
    const Buffer part = host.slice({0, range.size()});
    if (step % 5 == 0) {
      device->copy(part, file.slice(range));
      part.wait();
      ASSERT_TRUE(std::equal(&expected[range.begin], &expected[range.begin] + range.size(),
                             part.tensor().data_ptr<float>()));
    } else {
      device->stream(Lane::kHost).fill(part, step);
      device->copy(file.slice(range), part);
      std::fill_n(&expected[range.begin], range.size(), step);
    }
  }
  device->copy(host, file);
  host.wait();
  EXPECT_TRUE(std::equal(expected.begin(), expected.end(), host.tensor().data_ptr<float>()));
}

TEST(MemoryTracker, CountsMemoryUntilItsLastHandleIsGone) {
  const std::unique_ptr<Device> device = test_device(0);
  MemoryTracker memory_tracker(*device, silent_log);
  const Buffer weights = memory_tracker.allocate({Category::kWeights, 1000, DType::kBf16});
  const Buffer pinned = memory_tracker.allocate(elements(1000, DType::kFp32, {Memory::kHost}));
  Buffer part = memory_tracker.allocate({Category::kGradients, 500, DType::kFp32}).slice({0, 1});
  EXPECT_EQ(memory_tracker.usage().of(Memory::kDevice, Category::kGradients), 2000);
  part = {};
  EXPECT_EQ(memory_tracker.usage().of(Memory::kDevice, Category::kGradients), 0);
  EXPECT_EQ(memory_tracker.peak_device_bytes(), 4000);
  EXPECT_EQ(memory_tracker.usage().pinned(), 4000);
  EXPECT_THAT([&] { memory_tracker.allocate(elements(int64_t{1} << 56)); },
              testing::ThrowsMessage<CapacityError>(testing::HasSubstr("weights 2.0 KiB")));
}

// With no GPU, what fails must be the driver, and not the loading of LibTorch's CUDA half.
TEST(CudaDevice, FindsItsOperators) {
  if (!cuda_version() || cuda_device_count() > 0) GTEST_SKIP();
  EXPECT_THROW(make_cuda_device(0, nullptr), c10::Error);
}

struct DeviceThatCannotPin final : Device {
  at::Device aten() const override { return at::kCPU; }
  DeviceKind kind() const override { return {}; }
  std::shared_ptr<void> allocate(int64_t bytes) override { return map_pages(bytes); }
  std::shared_ptr<void> allocate_pinned(int64_t /*bytes*/) override { return nullptr; }
  int64_t free_bytes() const override { return 0; }
  int64_t peak_bytes() const override { return 0; }
};

TEST(MemoryTracker, GoesOnUnpinnedWithOneWarning) {
  DeviceThatCannotPin device;
  test::RecordingLog log;
  MemoryTracker memory_tracker(device, log);
  const Buffer unasked =
      memory_tracker.allocate(elements(10, DType::kFp32, {Memory::kHost, /*pinned=*/false}));
  EXPECT_THAT(log.warnings, testing::IsEmpty());
  const Buffers buffers = {memory_tracker.allocate(elements(10, DType::kFp32, {Memory::kHost})),
                           memory_tracker.allocate(elements(10, DType::kFp32, {Memory::kHost}))};
  EXPECT_EQ(buffers[1].tensor().add_(1).sum().item<float>(), 10);
  EXPECT_EQ(memory_tracker.usage().pinned(), 0);
  EXPECT_THAT(log.warnings, testing::ElementsAre(testing::HasSubstr("ulimit -l")));
}

}  // namespace
}  // namespace zerotrain
