# Simulated GPUs; see docs/development/simulated-gpus.md. Only the operators' wrappers link LibTorch, since the
# rest is preloaded into every process of a command.

find_library(CUBLAS_LIBRARY NAMES libcublas.so.${cuda_major} HINTS ${torch_nvidia_dirs} PATH_SUFFIXES lib REQUIRED)
find_library(CUBLASLT_LIBRARY NAMES libcublasLt.so.${cuda_major} HINTS ${torch_nvidia_dirs} PATH_SUFFIXES lib REQUIRED)
find_library(CUDA_DRIVER_STUB cuda HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} PATH_SUFFIXES stubs REQUIRED)

# Lists every function that NVIDIA's libraries export. Those that need no GPU stay the real ones.
execute_process(
  COMMAND ${CMAKE_NM} -D --defined-only ${CUDART_LIBRARY} ${CUBLAS_LIBRARY} ${CUBLASLT_LIBRARY} ${NCCL_LIBRARY}
          ${CUDA_DRIVER_STUB}
  OUTPUT_VARIABLE exported COMMAND_ERROR_IS_FATAL ANY)
file(READ ${NVML_INCLUDE_DIR}/nvml.h declared)
string(REGEX MATCHALL "( [TW]|DECLDIR) (cu|__cuda|nccl|nvml)[A-Za-z0-9_]+" functions "${exported}${declared}")
list(TRANSFORM functions REPLACE ".* (.*)" "NVIDIA_FUNCTION(\\1)")
list(FILTER functions EXCLUDE REGEX "\\((cudaGetError(Name|String)|cublasLtGetVersion|ncclGet(Version|ErrorString))\\)")
list(REMOVE_DUPLICATES functions)
list(JOIN functions "\n" functions)
file(CONFIGURE OUTPUT nvidia_functions.inc CONTENT "${functions}\n")

add_library(simulated_machine OBJECT machine.cpp clock/estimate.cpp)
target_link_libraries(simulated_machine PUBLIC zerotrain_pricing zerotrain_options)

# The clock prices our kernels by what the compiler makes of them.
set(compiled ${PROJECT_BINARY_DIR}/own_kernels)
add_custom_command(OUTPUT ${compiled}.ptx ${compiled}.sm_80 ${compiled}.sm_90
  COMMAND ${CMAKE_COMMAND} -DNVCC=${CMAKE_CUDA_COMPILER} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=${compiled}
          -DDEPFILE=own_kernels.d -P ${CMAKE_CURRENT_SOURCE_DIR}/clock/compile_kernels.cmake
  DEPENDS clock/compile_kernels.cmake DEPFILE own_kernels.d)
add_custom_target(compiled_kernels ALL DEPENDS ${compiled}.ptx)

add_executable(simulated_gpu command.cpp)
target_link_libraries(simulated_gpu PRIVATE simulated_machine CLI11::CLI11)
target_compile_options(simulated_gpu PRIVATE $<$<CONFIG:Release>:-O0>)
add_executable(simulated_nvidia_smi nvidia_smi.cpp)
target_link_libraries(simulated_nvidia_smi PRIVATE simulated_machine)

set(clock_sources clock/compiled_kernels.cpp clock/ptx.cpp clock/ptx_arithmetic.cpp clock/thread_trace.cpp
                  clock/timeline.cpp)
add_library(simulated_gpus SHARED ${clock_sources}
  gpu/host_access.cpp gpu/host_threads.cpp gpu/memory.cpp gpu/uses.cpp gpu/work.cpp
  libraries/cublas.cpp libraries/cudart_devices.cpp libraries/cudart_launches.cpp libraries/cudart_memory.cpp
  libraries/cudart_streams.cpp libraries/libcuda.cpp libraries/nccl.cpp libraries/nvml.cpp libraries/ring.cpp
  libraries/unknown_calls.cpp own_kernels/grouped_matmul.cpp own_kernels/own_kernels.cpp)
zerotrain_compile_together(simulated_gpus ${clock_sources})
target_include_directories(simulated_gpus BEFORE PRIVATE own_kernels ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(simulated_gpus SYSTEM PRIVATE
  ${NCCL_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} ${NVML_INCLUDE_DIR} ${torch_dir}/include)
target_compile_options(simulated_gpus PRIVATE -U_FORTIFY_SOURCE -ftls-model=initial-exec)
set_source_files_properties(libraries/nccl.cpp own_kernels/grouped_matmul.cpp own_kernels/own_kernels.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-math-errno;-fno-strict-aliasing;-fvisibility-inlines-hidden;-Wno-unknown-pragmas")
target_link_libraries(simulated_gpus PRIVATE simulated_machine Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(simulated_gpus PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libraries/exports.map)

set(operator_sources operators/attention.cpp operators/grouped.cpp operators/operator_prices.cpp
                     operators/operators.cpp)
add_library(simulated_operators MODULE ${operator_sources})
zerotrain_compile_together(simulated_operators ${operator_sources})
target_link_libraries(simulated_operators PRIVATE simulated_gpus zerotrain_pricing zerotrain_options
                      zerotrain::libtorch zerotrain_cuda)

set_target_properties(simulated_gpus simulated_operators PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
add_custom_target(simulator DEPENDS simulated_gpu simulated_nvidia_smi simulated_gpus simulated_operators
                                    compiled_kernels)

foreach(program planted_faults timed_programs)
  add_executable(${program} tests/${program}.cpp)
  target_link_libraries(${program} PRIVATE zerotrain_cuda zerotrain_options Threads::Threads)
  target_link_options(${program} PRIVATE LINKER:--as-needed)
  target_compile_options(${program} PRIVATE $<$<CONFIG:Release>:-O0>)
endforeach()
add_library(hanging_abort MODULE tests/hanging_abort.cpp)
set(broken_operators broken_attention broken_grouped_matmul)
foreach(module IN LISTS broken_operators)
  add_library(${module} MODULE tests/${module}.cpp)
  target_link_libraries(${module} PRIVATE zerotrain::libtorch zerotrain_options)
endforeach()
set_target_properties(hanging_abort ${broken_operators} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
