#include "runtime/monitor/event_file.h"

#include <unistd.h>

#include <bit>
#include <chrono>

#include "comm/job/network.h"
#include "core/regex.h"
#include "core/text.h"

namespace zerotrain {
namespace {

enum class Wire : uint8_t { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };

template <class Number>
std::string little_endian(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes += static_cast<char>(number);
}

std::string field(unsigned number, Wire wire, const std::string& value) {
  return varint(number << 3 | static_cast<unsigned>(wire)) +
         (wire == Wire::kBytes ? varint(value.size()) : "") + value;
}

std::string masked_crc32c(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<unsigned char>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ ((crc & 1) != 0 ? 0x82F63B78 : 0);
  }
  return little_endian(std::rotr(~crc, 15) + 0xA282EAD8);
}

double unix_time() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

// The fields' numbers are those of TensorBoard's event.proto and summary.proto. Files are read in
// the order of their names.
EventFile::EventFile(const Path& folder, int64_t first_step)
    : file_(File::create(folder / formatted("events.out.tfevents.{:.6f}.{}.{}", unix_time(),
                                            host_name(), ::getpid()))) {
  write_event(0, field(3, Wire::kBytes, "brain.Event:2"));
  write_event(first_step,
              field(7, Wire::kBytes, field(1, Wire::kVarint, varint(1))));  // a session's start
}

void EventFile::remove_all_in(const Path& folder) {
  constexpr const char* kOurs = R"(events\.out\.tfevents\.\d+\.\d{6}\..*\.\d+)";
  for (const auto& entry : std::vector(std::filesystem::directory_iterator(folder), {})) {
    if (!entry.is_symlink() && is_ascii_match(entry.path().filename().string(), kOurs))
      remove(entry.path());
  }
}

void EventFile::add(int64_t step,
                    const std::vector<std::pair<std::string, double>>& scalars) const {
  std::string summary;
  for (const auto& [tag, value] : scalars)
    summary += field(1, Wire::kBytes,
                     field(1, Wire::kBytes, tag) +
                         field(2, Wire::kFixed32, little_endian(static_cast<float>(value))));
  write_event(step, field(5, Wire::kBytes, summary));
}

void EventFile::write_event(int64_t step, const std::string& fields) const {
  const std::string event = field(1, Wire::kFixed64, little_endian(unix_time())) +
                            field(2, Wire::kVarint, varint(step)) + fields;
  const std::string length = little_endian(uint64_t{event.size()});
  file_.append(length + masked_crc32c(length) + event + masked_crc32c(event));
}

}  // namespace zerotrain
