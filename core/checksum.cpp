#include "core/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "core/text.h"

namespace zerotrain {

struct Checksum::State : XXH3_state_t {};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(state_.get()); }

Checksum::~Checksum() = default;

Checksum& Checksum::add(const void* data, size_t bytes) {
  XXH3_64bits_update(state_.get(), data, bytes);
  return *this;
}

std::string Checksum::hex() const { return formatted("{:016x}", XXH3_64bits_digest(state_.get())); }

}  // namespace zerotrain
