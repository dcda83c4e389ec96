# Decides whether the CUDA path is built (`zerotrain_has_cuda`), and defines `zerotrain_cuda`.

set(zerotrain_has_cuda OFF)
if(NOT ZEROTRAIN_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
# pip puts LibTorch's NVIDIA libraries beside it. One process must load only one copy of each.
file(GLOB torch_nvidia_dirs ${torch_dir}/../nvidia/*)
list(TRANSFORM torch_nvidia_dirs REPLACE "/torch/\\.\\./" "/")
find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${torch_nvidia_dirs} ENV CUDA_HOME PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES libnccl.so.2 HINTS ${torch_nvidia_dirs} ENV CUDA_HOME PATH_SUFFIXES lib lib64)

if(NOT CMAKE_CUDA_COMPILER)
  set(cuda_obstacle "nvcc is not on PATH")
elseif(NOT EXISTS ${torch_dir}/lib/libtorch_cuda.so)
  set(cuda_obstacle "the LibTorch in ${torch_dir} is a CPU-only build")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(cuda_obstacle "NCCL was not found (set NCCL_INCLUDE_DIR and NCCL_LIBRARY)")
endif()
if(cuda_obstacle AND ZEROTRAIN_CUDA STREQUAL "AUTO")
  message(STATUS "Building without CUDA: ${cuda_obstacle}")
  return()
elseif(cuda_obstacle)
  message(FATAL_ERROR "ZEROTRAIN_CUDA is on, but ${cuda_obstacle}.")
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(capabilities 75 80 90)
  if(SKBUILD)
    list(APPEND capabilities 100 120)
  endif()
  include(${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake)
  zerotrain_cuda_architectures(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_COMPILER} ${capabilities})
endif()
set(CMAKE_CUDA_STANDARD 17)  # CMake 3.25.1 cannot ask nvcc for 20
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
enable_language(CUDA)
string(APPEND CMAKE_CUDA_FLAGS " -Xfatbin=-compress-all")  # or the kernels are half of the program
# nvcc's host compiler may be older than CXX, whose libstdc++ must be the one that is linked.
list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/")

string(REGEX MATCH "^[0-9]+" cuda_major ${CMAKE_CUDA_COMPILER_VERSION})
file(STRINGS ${torch_dir}/lib/libc10_cuda.so torch_cudart REGEX "^libcudart.*\\.so\\.[0-9]+$" LIMIT_COUNT 1)
if(torch_cudart AND NOT torch_cudart MATCHES "\\.${cuda_major}$")
  message(FATAL_ERROR "LibTorch uses ${torch_cudart}, but nvcc is CUDA ${cuda_major}. "
                      "Use a LibTorch built for CUDA ${cuda_major}, or pass -DZEROTRAIN_CUDA=OFF.")
endif()
find_library(CUDART_LIBRARY NAMES libcudart.so.${cuda_major} REQUIRED
             HINTS ${torch_nvidia_dirs} ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} PATH_SUFFIXES lib)

add_library(zerotrain_cuda INTERFACE)
target_include_directories(zerotrain_cuda SYSTEM INTERFACE ${NCCL_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# libtorch_cuda is not linked: device/cuda_device.cpp loads it, from beside this one.
target_link_libraries(zerotrain_cuda INTERFACE
  ${torch_dir}/lib/libc10_cuda.so ${CUDART_LIBRARY} ${NCCL_LIBRARY} ${CMAKE_DL_LIBS})
set(zerotrain_has_cuda ON)
