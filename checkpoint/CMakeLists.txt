zerotrain_layer(checkpoint
  SOURCES adapter.cpp checkpoint.cpp checkpoint_folder.cpp checkpoint_writer.cpp deepspeed_import.cpp
          export.cpp full_disk.cpp hub.cpp hub_client.cpp manifest.cpp merge.cpp model_description.cpp model_folder.cpp pickle.cpp pretrained.cpp quantized_load.cpp safetensors.cpp
          stored_model.cpp tensor_store.cpp torch_file.cpp transfer.cpp
  USES zero data
  LIBRARIES zlibstatic)
zerotrain_hot_sources(quantized_load.cpp)

if(CURL_FOUND AND OpenSSL_FOUND)
  target_sources(zerotrain_checkpoint PRIVATE http.cpp)
  target_link_libraries(zerotrain_checkpoint PRIVATE CURL::libcurl OpenSSL::Crypto)
else()
  message(STATUS "Building without libcurl or OpenSSL: hub names resolve from the cache only")
  target_sources(zerotrain_checkpoint PRIVATE no_http.cpp)
endif()
