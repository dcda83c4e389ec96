zerotrain_layer(data
  SOURCES added_tokens.cpp batch_plan.cpp bpe.cpp chat_template.cpp conversation.cpp dataset.cpp input_file.cpp
          jinja/builtins.cpp jinja/lexer.cpp jinja/operators.cpp jinja/parser.cpp jinja/printing.cpp
          jinja/strings.cpp jinja/template.cpp jinja/value.cpp normalizer.cpp packer.cpp pre_tokenizer.cpp
          record_encoder.cpp records.cpp text_pattern.cpp token_cache.cpp tokenize.cpp tokenizer.cpp unicode.cpp
  USES models
  LIBRARIES utf8proc zlibstatic)
zerotrain_hot_sources(bpe.cpp records.cpp unicode.cpp)
