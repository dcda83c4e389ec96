# Of zerotrain, it can include only the public headers.
set(sources bench.cpp chat.cpp command.cpp console.cpp consolidate.cpp data.cpp doctor.cpp eval.cpp events.cpp
            generate.cpp inspect.cpp keys.cpp plan.cpp table.cpp train.cpp trainer_flags.cpp)
add_executable(zerotrain main.cpp ${sources})
zerotrain_compile_together(zerotrain ${sources})
target_link_libraries(zerotrain PRIVATE
  $<LINK_ONLY:zerotrain_api> zerotrain_public zerotrain_warnings CLI11::CLI11 nlohmann_json::nlohmann_json)
if(TARGET zerotrain_tables)
  add_dependencies(zerotrain zerotrain_tables)
endif()
