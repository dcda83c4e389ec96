#include <gmock/gmock.h>

#include <future>
#include <random>

#include "core/ledger.h"

namespace zerotrain {
namespace {

// scripts/gpu-check runs these on a card too.
std::unique_ptr<Device> test_device(uint64_t seed) {
  if (environment("ZEROTRAIN_TEST_DEVICE") == "cuda")
    return make_cuda_device(0, std::make_shared<Cancellation>());
  return make_cpu_device(seed);
}

// Catches any missing wait: a read before its write, or a write over an unfinished read or write.
TEST(Stream, RandomWorkOnManyStreamsEqualsThatWorkInOrder) {
  for (unsigned seed = 0; seed < 3; ++seed) {
    const std::unique_ptr<Device> device = test_device(seed);
    Ledger ledger(*device);
    const std::array streams = {&device->compute(), &device->gather(), &device->reduce(),
                                &device->upload()};
    std::array<double, 5> expected{};
    Buffers buffers;
    while (buffers.size() < expected.size())
      buffers.push_back(ledger.allocate(Category::kSlots, 1 << 14, DType::kFp64));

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
  const Buffer buffer = Ledger(*device).allocate(Category::kSlots, 1, DType::kFp32);
  std::promise<void> compute_ran;
  device->gather().submit({.writes = {buffer}}, [&] {
    EXPECT_EQ(compute_ran.get_future().wait_for(std::chrono::seconds(60)),
              std::future_status::ready);
  });
  device->compute().submit({}, [&] { compute_ran.set_value(); });
  buffer.wait();
}

TEST(Stream, AnErrorReachesWhoeverDependsOnTheWork) {
  const std::unique_ptr<Device> device = make_cpu_device();
  Ledger ledger(*device);
  const Buffer first = ledger.allocate(Category::kSlots, 1, DType::kFp32);
  const Buffer second = ledger.allocate(Category::kSlots, 1, DType::kFp32);
  device->gather().submit({.writes = {first}}, [] { throw Error("no route"); });
  device->reduce().copy(second, first);
  EXPECT_THAT([&] { device->compute().submit({.reads = {second}}, [] { FAIL(); }); },
              testing::ThrowsMessage<Error>(testing::StrEq("no route")));
}

TEST(Ledger, CountsMemoryUntilItsLastHandleIsGone) {
  const std::unique_ptr<Device> device = test_device(0);
  Ledger ledger(*device);
  const Buffer weights = ledger.allocate(Category::kWeights, 1000, DType::kBf16);
  const Buffer pinned = ledger.allocate(Category::kStaging, 1000, DType::kFp32, Memory::kPinned);
  Buffer part = ledger.allocate(Category::kGradients, 500, DType::kFp32).slice({0, 1});
  EXPECT_EQ(ledger.device_bytes(Category::kGradients), 2000);
  part = {};
  EXPECT_EQ(ledger.device_bytes(Category::kGradients), 0);
  EXPECT_EQ(ledger.peak_device_bytes(), 4000);
  EXPECT_THAT([&] { ledger.allocate(Category::kOptimizer, int64_t{1} << 56, DType::kFp32); },
              testing::ThrowsMessage<CapacityError>(testing::HasSubstr("weights 2.0 KiB")));
}

}  // namespace
}  // namespace zerotrain
