// Records when each kernel and copy of a process ran on its GPU, without changing the program. The
// driver loads this library when CUDA_INJECTION64_PATH names it. kernel_times.py reads the result.

#include <cupti.h>
#include <cxxabi.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <string>
#include <thread>

namespace {

// Never destroyed, since CUPTI may deliver records while the process exits.
std::ofstream& trace() {
  static auto* const kFile = new std::ofstream(std::string(std::getenv("KERNEL_TRACE_FOLDER")) +
                                               "/" + std::to_string(::getpid()) + ".tsv");
  return *kFile;
}

std::string demangled(const char* name) {
  const std::unique_ptr<char, decltype(&std::free)> text(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), &std::free);
  return text ? text.get() : name;
}

template <class Record>
void write_line(const Record& record, const std::string& name, uint64_t blocks = 0,
                int threads = 0) {
  trace() << record.start << '\t' << record.end << '\t' << blocks << '\t' << threads << '\t' << name
          << '\n';
}

// Later versions of these records only add fields at the end.
void write_record(const CUpti_Activity* record) {
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const auto& kernel = *reinterpret_cast<const CUpti_ActivityKernel9*>(record);
    write_line(kernel, demangled(kernel.name),
               static_cast<uint64_t>(kernel.gridX) * kernel.gridY * kernel.gridZ,
               kernel.blockX * kernel.blockY * kernel.blockZ);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    write_line(*reinterpret_cast<const CUpti_ActivityMemcpy5*>(record), "memcpy");
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    write_line(*reinterpret_cast<const CUpti_ActivityMemset4*>(record), "memset");
  }
}

void give_buffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *bytes = size_t{1} << 18;
  *buffer = new uint8_t[*bytes];
  *most_records = 0;
}

void take_buffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/,
                 size_t used) {
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used, &record) == CUPTI_SUCCESS) write_record(record);
  trace().flush();
  delete[] buffer;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming): the driver calls it by this name
extern "C" [[gnu::visibility("default")]] int InitializeInjection() {
  if (cuptiActivityRegisterCallbacks(give_buffer, take_buffer) != CUPTI_SUCCESS) return 0;
  for (const CUpti_ActivityKind kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                        CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET}) {
    if (cuptiActivityEnable(kind) != CUPTI_SUCCESS) return 0;
  }
  // zerotrain exits without running handlers, so the records are collected as it goes.
  std::thread([] {
    do std::this_thread::sleep_for(std::chrono::milliseconds(50));
    while (cuptiActivityFlushAll(0) == CUPTI_SUCCESS);
  }).detach();
  return 1;
}
