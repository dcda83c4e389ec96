// What the clock has found for one GPU. It lies in the machine's file, so all processes add to it,
// and it starts as zeros.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <ostream>
#include <string_view>

#include "tests/simulator/clock/prices.h"

namespace simulator {

class Estimate {
 public:
  // When the GPU's last work ends.
  double seconds() const { return seconds_; }
  void extend_to(double seconds);

  void add(std::string_view kernel, int64_t launches, const pricing::Price& price);

  // Writes two members of a JSON object: the time, and the kernels with the slowest first.
  void write(std::ostream& out) const;

 private:
  struct Row {
    std::atomic<size_t> hash;  // of the name, or 0 if the row is free
    char name[128];
    std::atomic<int64_t> launches;
    std::atomic<double> seconds;
    std::atomic<double> flops;
    std::atomic<double> bytes;
  };

  Row& row_of(std::string_view kernel);

  std::atomic<double> seconds_;
  std::array<Row, 1024> rows_;
};

}  // namespace simulator
