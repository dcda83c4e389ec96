zerotrain_layer(hub SOURCES hub_client.cpp repository.cpp USES core)

if(CURL_FOUND AND OpenSSL_FOUND)
  target_sources(zerotrain_hub PRIVATE http.cpp)
  target_link_libraries(zerotrain_hub PRIVATE CURL::libcurl OpenSSL::Crypto)
else()
  message(STATUS "Building without libcurl or OpenSSL: hub names resolve from the cache only")
  target_sources(zerotrain_hub PRIVATE no_http.cpp)
endif()
