zerotrain_layer(core
  SOURCES aten.cpp buffer.cpp cards.cpp checksum.cpp cpu_device.cpp device.cpp disk.cpp dtype.cpp file.cpp host_memory.cpp
          host_streams.cpp inputs.cpp json.cpp ledger.cpp regex.cpp slice.cpp stream.cpp swap_file.cpp tensor_arena.cpp
          text.cpp text_decoder.cpp timeline.cpp
  LIBRARIES OpenMP::OpenMP_CXX pcre2-8-static ${CMAKE_DL_LIBS})
target_link_libraries(zerotrain_core PUBLIC nlohmann_json::nlohmann_json Threads::Threads)
target_include_directories(zerotrain_core SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})

if(zerotrain_has_cuda)
  target_sources(zerotrain_core PRIVATE cuda_device.cpp cuda_streams.cpp)
  target_link_libraries(zerotrain_core PRIVATE zerotrain_cuda)
else()
  target_sources(zerotrain_core PRIVATE no_cuda_device.cpp)
endif()
zerotrain_hot_sources(checksum.cpp slice.cpp)
