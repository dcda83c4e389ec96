zerotrain_layer(text
  SOURCES companion_files.cpp unicode.cpp
          chat/answer.cpp chat/chat_template.cpp chat/conversation.cpp chat/exchange.cpp chat/kept_history.cpp
          chat/message_format.cpp chat/turn.cpp chat/turn_text.cpp
          jinja/builtins.cpp jinja/lexer.cpp jinja/operators.cpp jinja/parser.cpp jinja/printing.cpp jinja/strings.cpp
          jinja/template.cpp jinja/value.cpp
          tokenizer/added_tokens.cpp tokenizer/bpe.cpp tokenizer/description.cpp tokenizer/normalizer.cpp
          tokenizer/pre_tokenizer.cpp tokenizer/text_pattern.cpp tokenizer/tokenizer.cpp
  USES core
  LIBRARIES utf8proc)
zerotrain_hot_sources(tokenizer/bpe.cpp unicode.cpp)
