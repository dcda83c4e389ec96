#include "checkpoint/transfer.h"

namespace zerotrain {
namespace {

constexpr int64_t kStagingElements = int64_t{1} << 21;

// A holding short enough for a staging buffer, and the one that it goes through.
struct Piece {
  Holding holding;
  Buffer staging;
};

std::vector<Piece> pieces_of(const std::vector<Holding>& holdings, Ledger& ledger) {
  int64_t longest = 0;
  for (const Holding& holding : holdings) longest = std::max(longest, holding.slice.size());
  longest = std::min(longest, kStagingElements);
  const auto allocate = [&] {
    return ledger.allocate({.count = longest, .place = {Memory::kHost}});
  };
  const std::array staging = {allocate(), allocate()};

  std::vector<Piece> pieces;
  for (const auto& [slice, data] : holdings) {
    for (int64_t begin = 0; begin < slice.size(); begin += longest) {
      const Range part{begin, std::min(begin + longest, slice.size())};
      pieces.push_back(
          {{slice.subslice(part), data.slice(part)},
           staging[pieces.size() % 2].reinterpret(data.dtype()).slice({0, part.size()})});
    }
  }
  return pieces;
}

}  // namespace

void fill_holdings(const std::vector<Holding>& holdings, const SliceSource& source,
                   Ledger& ledger) {
  for (const auto& [holding, staging] : pieces_of(holdings, ledger)) {
    staging.wait();
    source(holding.slice, staging.dtype(), staging.tensor().data_ptr());
    ledger.device().copy(holding.data, staging);
  }
}

void drain_holdings(const std::vector<Holding>& holdings, const SliceSink& sink, Ledger& ledger) {
  const std::vector<Piece> pieces = pieces_of(holdings, ledger);
  const auto start = [&](size_t i) {
    if (i < pieces.size()) ledger.device().copy(pieces[i].staging, pieces[i].holding.data);
  };
  start(0);
  for (size_t i = 0; i < pieces.size(); ++i) {
    start(i + 1);
    const Buffer& staging = pieces[i].staging;
    staging.wait();
    sink(pieces[i].holding.slice, staging.dtype(), staging.tensor().data_ptr());
  }
}

}  // namespace zerotrain
