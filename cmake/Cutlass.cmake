# Sets `cutlass_include_dir` if the CUDA path is built and CUTLASS's headers are there, as NVIDIA's
# package nvidia-cutlass or a checkout has them.
set(CUTLASS_ROOT "$ENV{CUTLASS_ROOT}" CACHE PATH "A folder that has CUTLASS 4's include/, or NONE to build without it")
if(NOT zerotrain_has_cuda OR CUTLASS_ROOT STREQUAL "NONE")
  return()
endif()

execute_process(
  COMMAND ${zerotrain_python} -c "import importlib.util as u; print(u.find_spec('cutlass_library').submodule_search_locations[0])"
  OUTPUT_VARIABLE python_cutlass OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_path(cutlass_include_dir cutlass/gemm/kernel/default_gemm.h
          HINTS ${CUTLASS_ROOT} ${torch_dir}/../cutlass_library ${python_cutlass}
          PATH_SUFFIXES include source/include NO_DEFAULT_PATH NO_CACHE)
if(NOT cutlass_include_dir)
  message(STATUS "Building without CUTLASS: on most GPUs, an MoE's experts are multiplied one by one")
endif()
