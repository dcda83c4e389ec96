// Marks for source that is compiled both for a GPU and for a CPU.
#pragma once

#ifdef __CUDACC__
#define ZEROTRAIN_DEVICE __device__ __forceinline__
#define ZEROTRAIN_UNROLL _Pragma("unroll")
#else
#define ZEROTRAIN_DEVICE
#define ZEROTRAIN_UNROLL
#endif
