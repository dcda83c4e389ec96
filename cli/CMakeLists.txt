# Of zerotrain, it can include only the public headers.
add_executable(zerotrain
  bench.cpp command.cpp console.cpp consolidate.cpp data.cpp doctor.cpp eval.cpp generate.cpp inspect.cpp
  keys.cpp main.cpp plan.cpp table.cpp train.cpp)
target_link_libraries(zerotrain PRIVATE zerotrain_api zerotrain_warnings CLI11::CLI11 nlohmann_json::nlohmann_json)
