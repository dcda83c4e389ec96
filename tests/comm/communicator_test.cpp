// Every communication backend must pass the same tests.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/equal.h>
#include <gmock/gmock.h>

#include "comm/mesh.h"
#include "tests/support/ranks.h"

namespace zerotrain {
namespace {

using test::on_ranks;
using test::try_on_ranks;

// Small whole numbers, whose sums are exact in every type.
at::Tensor values_of_rank(int rank, int64_t count, DType dtype) {
  return (at::arange(count) * (rank + 3) % 23).to(scalar_type(dtype));
}

at::Tensor sum_over_ranks(int ranks, int64_t count, DType dtype) {
  at::Tensor sum = values_of_rank(0, count, dtype);
  for (int rank = 1; rank < ranks; ++rank) sum += values_of_rank(rank, count, dtype);
  return sum;
}

// With a GPU, each rank is a process that scripts/gpu-check starts, and the backend is NCCL.
class CommunicatorTest : public testing::TestWithParam<std::pair<Backend, int>> {
 protected:
  // The largest count takes the shared-memory transport several rounds.
  static void for_each_case(
      const std::function<void(Communicator&, at::Device, int64_t, DType)>& check) {
    const auto body = [&](Job& job) {
      const std::unique_ptr<Device> device =
          test::on_gpu() ? make_cuda_device(job.rank() % cuda_device_count(), job.cancellation())
                         : make_cpu_device(job.rank());
      Mesh mesh(job, *device, {.backend = GetParam().first});
      for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16, DType::kFp64}) {
        for (const int64_t count : {0, 1, 1001, dtype == DType::kFp32 ? 1'100'003 : 64})
          check(mesh.world(), device->aten(), count, dtype);
      }
    };
    if (!test::on_gpu()) return on_ranks(GetParam().second, body);
    Membership membership = Membership::from_environment().value_or(Membership());
    membership.attempt = testing::UnitTest::GetInstance()->current_test_info()->name();
    Job job(membership);
    body(job);
  }

  static bool holds(const Buffer& buffer, const at::Tensor& expected) {
    buffer.wait();
    return at::equal(buffer.tensor().cpu(), expected);
  }
};

TEST_P(CommunicatorTest, AllGather) {
  for_each_case([](Communicator& group, at::Device device, int64_t count, DType dtype) {
    Tensors parts;
    for (int rank = 0; rank < group.size(); ++rank)
      parts.push_back(values_of_rank(rank, count, dtype));
    for (const bool in_place : {false, true}) {
      const Buffer unsharded((at::cat(parts) * 0 - 1).to(device));
      const Buffer part =
          in_place ? unsharded.slice(even_share(unsharded.size(), group.size(), group.rank()))
                   : Buffer(parts[0].to(device).clone());
      part.tensor().copy_(parts[group.rank()]);
      group.all_gather(unsharded, part);
      EXPECT_TRUE(holds(unsharded, at::cat(parts))) << count << name_of(dtype);
    }
  });
}

TEST_P(CommunicatorTest, ReduceScatter) {
  for_each_case([](Communicator& group, at::Device device, int64_t count, DType dtype) {
    const Range own = Range{0, count}.shifted(group.rank() * count);
    for (const bool in_place : {false, true}) {
      const Buffer unsharded(values_of_rank(group.rank(), count * group.size(), dtype).to(device));
      const Buffer part =
          in_place ? unsharded.slice(own) : Buffer(unsharded.tensor().new_ones({count}));
      group.reduce_scatter(part, unsharded);
      EXPECT_TRUE(holds(
          part, sum_over_ranks(group.size(), unsharded.size(), dtype).slice(0, own.begin, own.end)))
          << count << name_of(dtype);
    }
  });
}

TEST_P(CommunicatorTest, AllReduceAndBroadcast) {
  for_each_case([](Communicator& group, at::Device device, int64_t count, DType dtype) {
    const Buffer summed(values_of_rank(group.rank(), count, dtype).to(device));
    const Buffer received(summed.tensor().clone());
    group.all_reduce(summed);
    group.broadcast(received, group.size() - 1);
    EXPECT_TRUE(holds(summed, sum_over_ranks(group.size(), count, dtype)))
        << count << name_of(dtype);
    EXPECT_TRUE(holds(received, values_of_rank(group.size() - 1, count, dtype)))
        << count << name_of(dtype);
  });
}

// The parts differ in size, and the last rank gets nothing.
TEST_P(CommunicatorTest, AllToAll) {
  for_each_case([](Communicator& group, at::Device device, int64_t count, DType dtype) {
    const auto part = [&](int from, int to) {
      const int64_t rows = to > 0 && to + 1 == group.size() ? 0 : count / (1 + from + to);
      return values_of_rank(2 * from + to, 2 * rows, dtype).view({rows, 2});
    };
    Tensors sent;
    Tensors expected;
    RowCounts to;
    RowCounts from;
    for (int rank = 0; rank < group.size(); ++rank) {
      to.push_back(sent.emplace_back(part(group.rank(), rank)).size(0));
      from.push_back(expected.emplace_back(part(rank, group.rank())).size(0));
    }
    const Buffer received((at::cat(expected) * 0 - 1).to(device));
    group.all_to_all(received, from, Buffer(at::cat(sent).to(device)), to);
    EXPECT_TRUE(holds(received, at::cat(expected))) << count << name_of(dtype);
  });
}

std::vector<std::pair<Backend, int>> backends() {
  if (test::on_gpu()) return {{Backend::kNccl, 0}};
  return {{Backend::kAuto, 1},
          {Backend::kSharedMemory, 2},
          {Backend::kSharedMemory, 3},
          {Backend::kGloo, 3}};
}

INSTANTIATE_TEST_SUITE_P(Contract, CommunicatorTest, testing::ValuesIn(backends()));

TEST(SharedMemory, SumsInFp32) {
  on_ranks(3, [](Job& job) {
    const std::unique_ptr<Device> device = make_cpu_device();
    Mesh mesh(job, *device, {.backend = Backend::kSharedMemory});
    // In bf16, 256 + 1 is 256.
    const Buffer value((at::arange(1) + (job.rank() == 0 ? 256 : 1)).to(at::kBFloat16));
    mesh.world().all_reduce(value);
    EXPECT_EQ(value.tensor().item<float>(), 258);
  });
}

TEST(Mesh, GroupsAreRowsAndColumnsOfTheGrid) {
  on_ranks(6, [](Job& job) {
    const std::unique_ptr<Device> device = make_cpu_device();
    Mesh mesh(job, *device, {.grid = {.tensor = 3}});
    const auto members = [&](Communicator& group) {
      const Buffer bits((at::arange(1) + (1 << job.rank())).to(at::kFloat));
      group.all_reduce(bits);
      bits.wait();
      return bits.tensor().item<int>();
    };
    EXPECT_EQ(members(mesh.tensor()), job.rank() < 3 ? 0b000111 : 0b111000);
    EXPECT_EQ(members(mesh.state().reduce), 0b001001 << job.rank() % 3);
  });
}

TEST(Job, OneRanksFailureEndsTheCollectiveAndIsReportedByAll) {
  for (const Backend backend : {Backend::kSharedMemory, Backend::kGloo}) {
    const auto failures = try_on_ranks(3, [&](Job& job) {
      const std::unique_ptr<Device> device = make_cpu_device();
      Mesh mesh(job, *device, {.backend = backend});
      if (job.rank() == 1) throw InputError("the cause");
      mesh.state().gather.barrier(*device);
    });
    EXPECT_THAT(failures,
                testing::Each(testing::Optional(testing::FieldsAre(2, "the cause", true))));
  }
}

TEST(Job, RanksThatKeepCompletingCollectivesNeverTimeOut) {
  for (const Backend backend : {Backend::kSharedMemory, Backend::kGloo}) {
    const auto take_turns = [&](Job& job) {
      const std::unique_ptr<Device> device = make_cpu_device();
      Mesh mesh(job, *device, {.backend = backend});
      for (int turn = 0; turn < 40; ++turn) {
        if (turn % 2 == job.rank()) std::this_thread::sleep_for(std::chrono::milliseconds(100));
        mesh.state().gather.barrier(*device);
      }
    };
    for (const std::optional<Failure>& failure : try_on_ranks(2, take_turns, {.progress = 2}))
      EXPECT_FALSE(failure) << failure->message;
  }
}

}  // namespace
}  // namespace zerotrain
