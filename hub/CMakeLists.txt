zerotrain_layer(hub SOURCES hub_client.cpp repository.cpp settings.cpp USES core)

if(CURL_FOUND AND OpenSSL_FOUND)
  target_sources(zerotrain_hub PRIVATE http.cpp)
  # Only their headers: the libraries are loaded when a download needs them.
  target_include_directories(zerotrain_hub SYSTEM PRIVATE
    $<TARGET_PROPERTY:CURL::libcurl,INTERFACE_INCLUDE_DIRECTORIES> ${OPENSSL_INCLUDE_DIR})
  target_link_libraries(zerotrain_hub PRIVATE ${CMAKE_DL_LIBS})
else()
  message(STATUS "Building without libcurl or OpenSSL: hub names resolve from the cache only")
  target_sources(zerotrain_hub PRIVATE no_http.cpp)
endif()
