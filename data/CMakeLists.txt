zerotrain_layer(data
  SOURCES bad_records.cpp batch_plan.cpp companion_files.cpp dataset.cpp packer.cpp passes.cpp provenance.cpp
          record_encoder.cpp record_hash.cpp sample_cutter.cpp token_cache.cpp token_lists.cpp tokenize.cpp unicode.cpp
          chat/answer.cpp chat/chat_encoder.cpp chat/chat_template.cpp chat/conversation.cpp chat/dialogue.cpp chat/exchange.cpp
          chat/kept_history.cpp chat/preference.cpp chat/sample_text.cpp chat/spelling.cpp chat/turn.cpp chat/turn_text.cpp
          jinja/builtins.cpp jinja/lexer.cpp jinja/operators.cpp jinja/parser.cpp jinja/printing.cpp
          jinja/strings.cpp jinja/template.cpp jinja/value.cpp
          readers/columns.cpp readers/dataset_card.cpp readers/fields.cpp readers/finding.cpp readers/input_file.cpp
          readers/json_text.cpp readers/records.cpp readers/splits.cpp readers/tables.cpp readers/token_files.cpp
          tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/description.cpp tokenizer/normalizer.cpp
          tokenizer/pre_tokenizer.cpp tokenizer/text_pattern.cpp tokenizer/tokenizer.cpp
  USES models
  LIBRARIES utf8proc zlibstatic libzstd_static yaml-cpp ${CMAKE_DL_LIBS})
zerotrain_hot_sources(readers/json_text.cpp readers/records.cpp readers/token_files.cpp tokenizer/bpe.cpp unicode.cpp)

if(TARGET zerotrain::arrow)
  add_library(zerotrain_tables MODULE tables/arrow_reader.cpp)
  target_link_libraries(zerotrain_tables PRIVATE zerotrain::arrow nlohmann_json::nlohmann_json zerotrain_warnings)
  set_target_properties(zerotrain_tables PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  install(TARGETS zerotrain_tables LIBRARY DESTINATION lib)  # where readers/tables.cpp looks
endif()
