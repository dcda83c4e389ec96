// The driver's own API: listing devices, and the kernels that LibTorch compiles as it runs.
#include <cuda.h>

#include "tests/simulator/libraries/cudart.h"

struct CUctx_st {};
struct CUmod_st {};
struct CUfunc_st {};

using namespace simulator;

CUresult cuInit(unsigned /*flags*/) {
  return visible_gpus().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(visible_gpus().size());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal < std::ssize(visible_gpus()) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::ranges::copy(Machine::uuid_bytes(visible_gpus().at(device)), uuid->bytes);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = has_context(visible_gpus().at(device)) ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context(visible_gpus().at(current_device())) ? &the<CUctx_st>() : nullptr;
  return CUDA_SUCCESS;
}

// NVRTC asks for the driver's private functions, and does without them.
CUresult cuGetExportTable(const void** table, const CUuuid* /*id*/) {
  *table = nullptr;
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  *module = &the<CUmod_st>();
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* /*name*/) {
  *function = &the<CUfunc_st>();
  return CUDA_SUCCESS;
}

// Only a kernel would read the map.
CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*,
                                const cuuint64_t*, const cuuint64_t*, const cuuint32_t*,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction /*function*/, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** /*arguments*/, void** /*extra*/) {
  if (!is_valid_launch({grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes))
    fault("cuLaunchKernel is past the GPU's limits");
  launch_foreign(stream, "cuLaunchKernel");
  return CUDA_SUCCESS;
}
