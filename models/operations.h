// The kernels that a block launches for a tile, from which the planner estimates its time.
#pragma once

#include <cstdint>
#include <vector>

namespace zerotrain {

struct Operations {
  // A projection's forward matmul. Backward has one of the same size for the input's gradient, and
  // another for the weight's if that trains.
  struct Matmul {
    int64_t rows = 0;  // in all groups
    int64_t inputs = 0;
    int64_t outputs = 0;
    bool trains = false;
    bool fp8 = false;
    bool unread = false;  // recomputation leaves it out
    int64_t experts = 0;  // if they are multiplied in one grouped matmul
    int64_t repeats = 1;
  };

  // Causal attention, over all of the tile's sequences.
  struct Attention {
    int64_t heads = 0;
    int64_t head_size = 0;
    int64_t window = 0;
  };

  // Kernels that are bound by memory.
  struct Elementwise {
    int64_t forward_bytes = 0;
    int64_t backward_bytes = 0;
    int64_t launches = 0;  // in forward; backward has about twice as many
  };

  Operations& add(const Operations& other) {
    matmuls.insert(matmuls.end(), other.matmuls.begin(), other.matmuls.end());
    attentions.insert(attentions.end(), other.attentions.begin(), other.attentions.end());
    return add(other.elementwise);
  }

  Operations& add(const Elementwise& other) {
    elementwise.forward_bytes += other.forward_bytes;
    elementwise.backward_bytes += other.backward_bytes;
    elementwise.launches += other.launches;
    return *this;
  }

  // Adds the matmuls of a projection, for this many rows.
  Operations& add(const std::vector<Matmul>& projection, int64_t rows, bool unread = false) {
    for (Matmul matmul : projection) {
      matmul.rows = rows;
      matmul.unread &= unread;
      matmuls.push_back(matmul);
    }
    return *this;
  }

  std::vector<Matmul> matmuls;
  std::vector<Attention> attentions;
  Elementwise elementwise;
};

}  // namespace zerotrain
