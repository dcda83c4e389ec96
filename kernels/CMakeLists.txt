zerotrain_layer(kernels
  SOURCES activation.cpp array.cpp autograd.cpp chunk_losses.cpp dropout.cpp embedding.cpp head_loss.cpp head_weight.cpp
          kernels.cpp linear.cpp low_rank.cpp matmul.cpp moment_codes.cpp nf4.cpp norm.cpp reference_ops.cpp
          self_check.cpp weight_gradient.cpp
          attention/attention.cpp attention/blockwise.cpp attention/checks.cpp attention/choice.cpp attention/cudnn.cpp
          attention/heads.cpp attention/ragged.cpp attention/reference_ops.cpp attention/shared_prefixes.cpp
          decoding/cached_attention.cpp decoding/checks.cpp decoding/reference_ops.cpp
          recurrent/checks.cpp recurrent/convolution.cpp recurrent/recurrence.cpp recurrent/gated_norm.cpp
          recurrent/reference_ops.cpp recurrent/unfused.cpp
          experts/checks.cpp experts/grouped.cpp experts/grouped_check.cpp experts/reference_ops.cpp experts/routing.cpp
          fp8/checks.cpp fp8/projection.cpp fp8/reference_ops.cpp fp8/rows.cpp
  USES device)
zerotrain_hot_sources(moment_codes.cpp nf4.cpp)

# cpu/kernels.cpp is compiled once for each instruction set, into a namespace of that name.
function(zerotrain_cpu_kernels isa)
  add_library(zerotrain_kernels_${isa} OBJECT cpu/kernels.cpp)
  target_link_libraries(zerotrain_kernels_${isa} PRIVATE zerotrain_warnings OpenMP::OpenMP_CXX)
  target_include_directories(zerotrain_kernels_${isa} PRIVATE ${zerotrain_views}/core ${zerotrain_views}/kernels)
  target_compile_definitions(zerotrain_kernels_${isa} PRIVATE ZEROTRAIN_ISA=${isa})
  target_compile_options(zerotrain_kernels_${isa} PRIVATE -O3 -fno-math-errno -fno-strict-aliasing -ffp-contract=fast ${ARGN})
  if(ZEROTRAIN_SANITIZE)  # instrumenting their unrolled loops takes many minutes, and kernels_test guards them
    target_compile_options(zerotrain_kernels_${isa} PRIVATE -fno-sanitize=all)
  endif()
  target_sources(zerotrain_kernels PRIVATE $<TARGET_OBJECTS:zerotrain_kernels_${isa}>)
endfunction()

zerotrain_cpu_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  zerotrain_cpu_kernels(avx2 -march=x86-64-v3)
  zerotrain_cpu_kernels(avx512 -march=x86-64-v4)
  zerotrain_cpu_kernels(avx512_bf16 -march=x86-64-v4 -mavx512bf16)
endif()
target_link_libraries(zerotrain_kernels PRIVATE OpenMP::OpenMP_CXX)

if(zerotrain_has_cuda)
  target_sources(zerotrain_kernels PRIVATE cuda/kernels.cu)
  target_link_libraries(zerotrain_kernels PRIVATE zerotrain_cuda)
else()
  target_sources(zerotrain_kernels PRIVATE no_cuda_kernels.cpp)
endif()

# Every 8.x GPU runs the code for 8.0, and later ones compile its PTX. A spill is a warning.
if(cutlass_include_dir)
  add_library(zerotrain_grouped_matmul OBJECT cuda/grouped_matmul.cu)
  set_target_properties(zerotrain_grouped_matmul PROPERTIES CUDA_ARCHITECTURES 80)
  target_include_directories(zerotrain_grouped_matmul PRIVATE
    ${zerotrain_views}/core ${zerotrain_views}/device ${zerotrain_views}/kernels)
  target_include_directories(zerotrain_grouped_matmul SYSTEM PRIVATE ${cutlass_include_dir})
  target_compile_options(zerotrain_grouped_matmul PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
  target_link_libraries(zerotrain_grouped_matmul PRIVATE zerotrain_warnings)
  target_sources(zerotrain_kernels PRIVATE $<TARGET_OBJECTS:zerotrain_grouped_matmul>)
else()
  target_sources(zerotrain_kernels PRIVATE no_cutlass.cpp)
endif()
