#include "tests/simulator/clock/estimate.h"

#include <algorithm>
#include <iomanip>
#include <vector>

#include "tests/simulator/machine.h"

namespace simulator {

void Estimate::extend_to(double seconds) {
  double known = seconds_;
  while (known < seconds && !seconds_.compare_exchange_weak(known, seconds)) {
  }
}

Estimate::Row& Estimate::row_of(std::string_view kernel) {
  const size_t hash = std::hash<std::string_view>()(kernel) | 1;
  for (size_t probe = 0; probe < rows_.size(); ++probe) {
    Row& row = rows_[(hash + probe) % rows_.size()];
    size_t found = 0;
    if (row.hash.compare_exchange_strong(found, hash)) kernel.copy(row.name, sizeof row.name - 1);
    if (row.hash == hash) return row;
  }
  fault("the clock keeps at most ", rows_.size(), " kernels apart");
}

void Estimate::add(std::string_view kernel, int64_t launches, const pricing::Price& price) {
  Row& row = row_of(kernel);
  row.launches += launches;
  row.seconds += price.seconds;
  row.flops += price.flops;
  row.bytes += price.bytes;
}

void Estimate::write(std::ostream& out) const {
  std::vector<const Row*> used;
  for (const Row& row : rows_) {
    if (row.hash != 0) used.push_back(&row);
  }
  std::ranges::sort(used, std::greater(), [](const Row* row) { return row->seconds.load(); });
  out << std::setprecision(12) << "\"estimated_seconds\": " << seconds() << ", \"kernels\": {";
  for (const Row* row : used) {
    out << (row == used.front() ? "\n    " : ",\n    ") << std::quoted(row->name)
        << ": {\"launches\": " << row->launches << ", \"estimated_seconds\": " << row->seconds
        << ", \"flops\": " << row->flops << ", \"bytes\": " << row->bytes << '}';
  }
  out << '}';
}

}  // namespace simulator
