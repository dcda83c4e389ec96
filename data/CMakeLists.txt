zerotrain_layer(data
  SOURCES dataset.cpp provenance.cpp
          batching/batch_plan.cpp batching/passes.cpp
          encoding/bad_records.cpp encoding/chat_encoder.cpp encoding/chat_pairs.cpp encoding/dialogue.cpp
          encoding/length_fitter.cpp encoding/packer.cpp encoding/prompts.cpp encoding/record_encoder.cpp
          encoding/record_hash.cpp encoding/sample_text.cpp encoding/token_cache.cpp encoding/token_lists.cpp
          encoding/tokenize.cpp
          readers/columns.cpp readers/dataset_card.cpp readers/fields.cpp readers/finding.cpp readers/input_file.cpp
          readers/json_text.cpp readers/records.cpp readers/splits.cpp readers/tables.cpp readers/token_files.cpp
  USES models text
  LIBRARIES utf8proc zlibstatic libzstd_static ${CMAKE_DL_LIBS})
zerotrain_hot_sources(readers/json_text.cpp readers/records.cpp readers/token_files.cpp)

if(TARGET zerotrain::arrow)
  add_library(zerotrain_tables MODULE readers/arrow/arrow_reader.cpp)
  target_link_libraries(zerotrain_tables PRIVATE zerotrain::arrow nlohmann_json::nlohmann_json zerotrain_warnings)
  set_target_properties(zerotrain_tables PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  install(TARGETS zerotrain_tables LIBRARY DESTINATION lib)  # where readers/tables.cpp looks
endif()
