zerotrain_layer(data
  SOURCES batch_plan.cpp bpe.cpp chat_template.cpp conversation.cpp dataset.cpp jinja/builtins.cpp
          jinja/lexer.cpp jinja/operators.cpp jinja/parser.cpp jinja/printing.cpp jinja/strings.cpp
          jinja/template.cpp jinja/value.cpp pre_tokenizer.cpp readers.cpp tokenizer.cpp unicode.cpp
  USES models
  LIBRARIES utf8proc)
zerotrain_hot_sources(bpe.cpp unicode.cpp)
