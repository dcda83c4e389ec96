# They use only the public API, as a program outside this tree would.
foreach(name custom_model distill finetune policy)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE zerotrain::zerotrain zerotrain_warnings)
endforeach()
