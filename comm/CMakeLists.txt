zerotrain_layer(comm
  SOURCES communicator.cpp mesh.cpp backends/shared_memory_transport.cpp
          job/admission.cpp job/cores.cpp job/failure.cpp job/heartbeats.cpp job/job.cpp job/membership.cpp
          job/network.cpp job/roster.cpp job/store.cpp
  USES kernels)

if(GLOO_INCLUDE_DIR)
  target_sources(zerotrain_comm PRIVATE backends/gloo_transport.cpp)
  target_include_directories(zerotrain_comm SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
else()
  message(STATUS "Building without Gloo (its headers were not found): CPU ranks must share a host")
  target_sources(zerotrain_comm PRIVATE backends/no_gloo_transport.cpp)
endif()

if(zerotrain_has_cuda)
  target_sources(zerotrain_comm PRIVATE backends/nccl_transport.cpp)
  target_link_libraries(zerotrain_comm PRIVATE zerotrain_cuda)
else()
  target_sources(zerotrain_comm PRIVATE backends/no_nccl_transport.cpp)
endif()
target_compile_definitions(zerotrain_comm PRIVATE ZEROTRAIN_VERSION="${PROJECT_VERSION}")
