#include "comm/communicator.h"

#include <ATen/ops/empty.h>

#include "core/error.h"

namespace zerotrain {
namespace {

void check_parts(const Buffer& unsharded, const Buffer& part, int ranks) {
  ZEROTRAIN_ASSERT(unsharded.size() == part.size() * ranks && unsharded.dtype() == part.dtype());
}

Stream::Work each_pair(const std::shared_ptr<Transport>& transport,
                       void (Transport::*collective)(const at::Tensor&, const at::Tensor&),
                       const Buffers& targets, const Buffers& sources) {
  return [=] {
    transport->in_one_launch([&] {
      for (size_t i = 0; i < targets.size(); ++i)
        std::invoke(collective, transport, targets[i].tensor(), sources[i].tensor());
    });
  };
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
  // Only in an all-to-all may the other ranks have something when this one has nothing.
  const bool is_empty = access.writes.empty() || access.writes.front().size() == 0;
  if (size() == 1 || (is_empty && collective != Collective::kAllToAll)) return;
  order_.add(static_cast<uint64_t>(id_) << 8 | (static_cast<uint64_t>(collective) + 1));
  constexpr std::array kNames = {"all-gather", "reduce-scatter", "all-reduce", "broadcast",
                                 "all-to-all"};
  stream_.submit({kNames.at(static_cast<size_t>(collective)), Activity::kCommunication}, access,
                 std::move(work));
}

void Communicator::all_gather(const Buffer& unsharded, const Buffer& part) {
  all_gather(Buffers{unsharded}, Buffers{part});
}

void Communicator::reduce_scatter(const Buffer& part, const Buffer& unsharded) {
  reduce_scatter(Buffers{part}, Buffers{unsharded});
}

void Communicator::all_gather(const Buffers& unsharded, const Buffers& parts) {
  for (size_t i = 0; i < unsharded.size(); ++i) {
    check_parts(unsharded[i], parts[i], size());
    if (size() == 1) stream_.copy(unsharded[i], parts[i]);
  }
  issue(Collective::kAllGather, {.reads = parts, .writes = unsharded},
        each_pair(transport_, &Transport::all_gather, unsharded, parts));
}

void Communicator::reduce_scatter(const Buffers& parts, const Buffers& unsharded) {
  Buffers both = parts;
  for (size_t i = 0; i < unsharded.size(); ++i) {
    check_parts(both.emplace_back(unsharded[i]), parts[i], size());
    if (size() == 1) stream_.copy(parts[i], unsharded[i]);
  }
  issue(Collective::kReduceScatter, {.writes = both},
        each_pair(transport_, &Transport::reduce_scatter, parts, unsharded));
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

void Communicator::all_to_all(const Buffer& received, const RowCounts& from, const Buffer& sent,
                              const RowCounts& to) {
  ZEROTRAIN_ASSERT(std::ssize(from) == size() && std::ssize(to) == size());
  if (size() == 1) stream_.copy(received, sent);
  issue(Collective::kAllToAll, {.reads = {sent}, .writes = {received}},
        [transport = transport_, in = RowsByRank{received.tensor(), from},
         out = RowsByRank{sent.tensor(), to}] { transport->all_to_all(in, out); });
}

void Communicator::barrier(Device& device) {
  const Buffer token(at::empty({1}, device.aten()));
  device.compute().fill(token, 0);
  all_reduce(token);
  token.wait();
}

}  // namespace zerotrain
