zerotrain_layer(blocks
  SOURCES tensor_spec.cpp
  USES comm)
