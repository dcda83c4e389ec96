zerotrain_layer(core
  SOURCES checksum.cpp child_process.cpp disk.cpp dtype.cpp file.cpp inputs.cpp json.cpp regex.cpp shell.cpp slice.cpp
          text.cpp text_decoder.cpp yaml.cpp
  LIBRARIES pcre2-8-static yaml-cpp)
target_link_libraries(zerotrain_core PUBLIC nlohmann_json::nlohmann_json Threads::Threads)
target_include_directories(zerotrain_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
# It has fmt's formatters, which must be declared before any other source uses them.
set_source_files_properties(text.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
zerotrain_hot_sources(checksum.cpp slice.cpp)
