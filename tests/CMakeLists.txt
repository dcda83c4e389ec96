# zerotrain_test(<layer> <source>...). All of the layer is linked, with only the layers below it, so
# a call that points upwards fails here.
function(zerotrain_test layer)
  add_executable(${layer}_test ${ARGN})
  target_link_libraries(${layer}_test PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,zerotrain_${layer}>"
                        zerotrain_options GTest::gmock GTest::gtest_main)
  target_compile_options(${layer}_test PRIVATE $<$<CONFIG:Release>:-O0>)
  add_test(NAME ${layer} COMMAND ${layer}_test --gtest_brief=1 WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(${layer} PROPERTIES TIMEOUT 900)
endfunction()

# The CUDA kernels' own source, compiled for the host. A misaligned vector access traps, as it would
# on a GPU.
add_library(cuda_kernels_on_host OBJECT kernels/shim/cuda_kernels_on_host.cpp kernels/shim/scheduler.cpp)
target_include_directories(cuda_kernels_on_host BEFORE PRIVATE kernels/shim)
target_link_libraries(cuda_kernels_on_host PRIVATE zerotrain_options zerotrain_public)
target_compile_options(cuda_kernels_on_host PRIVATE
  -fno-strict-aliasing -Wno-unknown-pragmas -fsanitize=alignment -fsanitize-undefined-trap-on-error)

zerotrain_test(core core/json_test.cpp core/slice_test.cpp)
target_link_libraries(core_test PRIVATE zerotrain::libtorch)  # as the oracle for slices
zerotrain_test(device device/stream_test.cpp)
zerotrain_test(kernels kernels/kernels_test.cpp kernels/fp8_test.cpp $<TARGET_OBJECTS:cuda_kernels_on_host>)
zerotrain_test(comm comm/communicator_test.cpp)
zerotrain_test(zero zero/loss_scaler_test.cpp)
zerotrain_test(checkpoint checkpoint/resharding_test.cpp)
zerotrain_test(engine engine/engine_test.cpp)
target_link_libraries(engine_test PRIVATE zerotrain_models)  # for some blocks to run
zerotrain_test(generation generation/scorers_test.cpp)
zerotrain_test(config runtime/config/config_test.cpp runtime/config/schedules_test.cpp)
zerotrain_test(api api/engine_test.cpp)

add_executable(plain_spiral api/plain_spiral.cpp)
target_link_libraries(plain_spiral PRIVATE zerotrain::libtorch zerotrain_options)
target_compile_options(plain_spiral PRIVATE $<$<CONFIG:Release>:-O0>)

set(nvml_hints ${torch_dir} ${cached_torch})
list(TRANSFORM nvml_hints APPEND /../nvidia/cu13/include)
find_path(NVML_INCLUDE_DIR nvml.h HINTS ${nvml_hints} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
if(NVML_INCLUDE_DIR)
  add_library(stand_in_driver MODULE device/stand_in_driver.cpp)
  target_include_directories(stand_in_driver SYSTEM PRIVATE ${NVML_INCLUDE_DIR})
  target_link_libraries(stand_in_driver PRIVATE zerotrain_options)
  set_target_properties(stand_in_driver PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
endif()

if(zerotrain_has_cuda AND NVML_INCLUDE_DIR AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_subdirectory(simulator)
  foreach(layer device kernels)
    add_test(NAME ${layer}_on_a_simulated_gpu COMMAND simulated_gpu --gpus 1 -- $<TARGET_FILE:${layer}_test>
             --gtest_brief=1 --gtest_filter=Stream*:All/*:Gpu*)
    set_tests_properties(${layer}_on_a_simulated_gpu PROPERTIES TIMEOUT 900 ENVIRONMENT ZEROTRAIN_TEST_DEVICE=cuda)
  endforeach()

  add_executable(cost_test models/cost_test.cpp)
  target_link_libraries(cost_test PRIVATE zerotrain_models zerotrain_engine simulated_machine zerotrain_cuda GTest::gmock)
  target_compile_options(cost_test PRIVATE $<$<CONFIG:Release>:-O0>)
  add_test(NAME costs COMMAND simulated_gpu --gpus 2 --no-values -- $<TARGET_FILE:cost_test> --gtest_brief=1)
  set_tests_properties(costs PROPERTIES TIMEOUT 900)
endif()

add_executable(print_nf4 kernels/print_nf4.cpp)
target_link_libraries(print_nf4 PRIVATE zerotrain_kernels zerotrain_options)
add_executable(print_chats data/print_chats.cpp)
target_link_libraries(print_chats PRIVATE zerotrain_data zerotrain_options)
add_executable(print_token_ids text/print_token_ids.cpp)
target_link_libraries(print_token_ids PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,zerotrain_text>" zerotrain_options)

if(zerotrain_fuzzes)
  add_executable(fuzz_parsers fuzz/parsers.cpp)
  target_link_libraries(fuzz_parsers PRIVATE zerotrain_commands zerotrain_options -fsanitize=fuzzer)
endif()
