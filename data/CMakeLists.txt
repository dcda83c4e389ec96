zerotrain_layer(data
  SOURCES batch_plan.cpp companion_files.cpp dataset.cpp packer.cpp passes.cpp provenance.cpp record_encoder.cpp
          sample_cutter.cpp token_cache.cpp token_lists.cpp tokenize.cpp unicode.cpp
          chat/answer.cpp chat/chat_encoder.cpp chat/chat_template.cpp chat/conversation.cpp chat/exchange.cpp
          chat/kept_history.cpp chat/sample_text.cpp chat/spelling.cpp chat/turn.cpp chat/turn_text.cpp
          jinja/builtins.cpp jinja/lexer.cpp jinja/operators.cpp jinja/parser.cpp jinja/printing.cpp
          jinja/strings.cpp jinja/template.cpp jinja/value.cpp
          readers/input_file.cpp readers/records.cpp readers/token_files.cpp
          tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/normalizer.cpp tokenizer/pre_tokenizer.cpp
          tokenizer/text_pattern.cpp tokenizer/tokenizer.cpp
  USES models
  LIBRARIES utf8proc zlibstatic)
zerotrain_hot_sources(readers/records.cpp readers/token_files.cpp tokenizer/bpe.cpp unicode.cpp)
