#include "comm/communicator.h"

#include <ATen/ops/empty.h>

#include "core/error.h"

namespace zerotrain {
namespace {

void check_parts(const Buffer& whole, const Buffer& part, int ranks) {
  ZEROTRAIN_ASSERT(whole.size() == part.size() * ranks && whole.dtype() == part.dtype());
}

}  // namespace

Communicator::Communicator(Group group, Stream& stream, std::shared_ptr<Transport> transport,
                           IssueOrder& order, int id)
    : group_(std::move(group)),
      stream_(stream),
      transport_(std::move(transport)),
      order_(order),
      id_(id) {}

void Communicator::issue(Collective collective, const Access& access, Stream::Work work) {
  for (const Buffers* buffers : {&access.reads, &access.writes}) {
    for (const Buffer& buffer : *buffers) ZEROTRAIN_ASSERT(buffer.tensor().is_contiguous());
  }
  if (size() == 1 || access.writes.front().size() == 0) return;
  order_.add(static_cast<uint64_t>(id_) << 8 | (static_cast<uint64_t>(collective) + 1));
  constexpr std::array kNames = {"all-gather", "reduce-scatter", "all-reduce", "broadcast"};
  stream_.submit({kNames.at(static_cast<size_t>(collective)), Activity::kCommunication}, access,
                 std::move(work));
}

void Communicator::all_gather(const Buffer& whole, const Buffer& part) {
  check_parts(whole, part, size());
  if (size() == 1) stream_.copy(whole, part);
  issue(Collective::kAllGather, {.reads = {part}, .writes = {whole}},
        [transport = transport_, to = whole.tensor(), from = part.tensor()] {
          transport->all_gather(to, from);
        });
}

void Communicator::reduce_scatter(const Buffer& part, const Buffer& whole) {
  check_parts(whole, part, size());
  if (size() == 1) stream_.copy(part, whole);
  issue(Collective::kReduceScatter, {.writes = {part, whole}},
        [transport = transport_, to = part.tensor(), from = whole.tensor()] {
          transport->reduce_scatter(to, from);
        });
}

void Communicator::all_reduce(const Buffer& values) {
  issue(Collective::kAllReduce, {.writes = {values}},
        [transport = transport_, tensor = values.tensor()] { transport->all_reduce(tensor); });
}

void Communicator::broadcast(const Buffer& values, int root) {
  issue(Collective::kBroadcast, {.writes = {values}},
        [transport = transport_, tensor = values.tensor(), root] {
          transport->broadcast(tensor, root);
        });
}

void Communicator::barrier(Device& device) {
  const Buffer token(at::empty({1}, device.aten()));
  device.compute().fill(token, 0);
  all_reduce(token);
  token.wait();
}

}  // namespace zerotrain
