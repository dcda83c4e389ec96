zerotrain_layer(comm
  SOURCES communicator.cpp cores.cpp failure.cpp heartbeats.cpp job.cpp membership.cpp mesh.cpp network.cpp
          roster.cpp shared_memory_transport.cpp store.cpp
  USES kernels)

if(GLOO_INCLUDE_DIR)
  target_sources(zerotrain_comm PRIVATE gloo_transport.cpp)
  target_include_directories(zerotrain_comm SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
else()
  message(STATUS "Building without Gloo (its headers were not found): CPU ranks must share a host")
  target_sources(zerotrain_comm PRIVATE no_gloo_transport.cpp)
endif()

if(zerotrain_has_cuda)
  target_sources(zerotrain_comm PRIVATE nccl_transport.cpp)
  target_link_libraries(zerotrain_comm PRIVATE zerotrain_cuda)
else()
  target_sources(zerotrain_comm PRIVATE no_nccl_transport.cpp)
endif()
set_source_files_properties(roster.cpp PROPERTIES COMPILE_DEFINITIONS ZEROTRAIN_VERSION="${PROJECT_VERSION}")
