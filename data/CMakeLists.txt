zerotrain_layer(data
  SOURCES batch_plan.cpp bpe.cpp dataset.cpp pre_tokenizer.cpp readers.cpp tokenizer.cpp unicode.cpp
  USES models
  LIBRARIES utf8proc)
zerotrain_hot_sources(bpe.cpp unicode.cpp)
