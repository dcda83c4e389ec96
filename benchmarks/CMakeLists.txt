foreach(name collectives matmul)
  add_executable(benchmark_${name} ${name}.cpp)
  target_link_libraries(benchmark_${name} PRIVATE zerotrain_commands zerotrain_options)
endforeach()
