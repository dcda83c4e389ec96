add_executable(zerotrain
  bench.cpp console.cpp consolidate.cpp data.cpp eval.cpp generate.cpp inspect.cpp keys.cpp main.cpp plan.cpp
  ranked_command.cpp table.cpp train.cpp)
target_link_libraries(zerotrain PRIVATE zerotrain_runtime zerotrain_options CLI11::CLI11)
target_compile_definitions(zerotrain PRIVATE ZEROTRAIN_VERSION="${PROJECT_VERSION}")
install(TARGETS zerotrain)
