# They use only the public API, as a program outside this tree would.
foreach(name custom_model distill finetune grpo policy)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE zerotrain::zerotrain zerotrain_warnings)
  target_compile_options(example_${name} PRIVATE $<$<CONFIG:Release>:-O0>)  # their work is in the library
endforeach()
