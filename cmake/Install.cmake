# What `cmake --install` and CPack give.

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/zerotrain)

install(TARGETS zerotrain)
install(TARGETS zerotrain_library zerotrain_public EXPORT zerotrain)
install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/zerotrain)
install(DIRECTORY docs TYPE DOC)
install(FILES README.md TYPE DOC)

install(EXPORT zerotrain NAMESPACE zerotrain:: FILE zerotrainTargets.cmake DESTINATION ${package_dir})
set(torch_hint ${torch_dir})
if(SKBUILD)
  set(torch_hint [[${CMAKE_CURRENT_LIST_DIR}/../../../../torch]])
endif()
configure_file(cmake/zerotrainConfig.cmake.in zerotrainConfig.cmake @ONLY)
write_basic_package_version_file(zerotrainConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/LibTorch.cmake ${PROJECT_BINARY_DIR}/zerotrainConfig.cmake
              ${PROJECT_BINARY_DIR}/zerotrainConfigVersion.cmake DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME zerotrain-${PROJECT_VERSION}-torch${torch_MAJOR}.${torch_MINOR}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
