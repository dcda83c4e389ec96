zerotrain_layer(device
  SOURCES aten.cpp buffer.cpp cpu_device.cpp device.cpp gpus.cpp host_memory.cpp host_streams.cpp memory_tracker.cpp
          stream.cpp swap_file.cpp tensor_arena.cpp timeline.cpp
  USES core
  LIBRARIES OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_link_libraries(zerotrain_device PUBLIC zerotrain_public)

if(zerotrain_has_cuda)
  target_sources(zerotrain_device PRIVATE cuda_device.cpp cuda_streams.cpp)
  target_link_libraries(zerotrain_device PRIVATE zerotrain_cuda)
else()
  target_sources(zerotrain_device PRIVATE no_cuda_device.cpp)
endif()
