zerotrain_layer(zero
  SOURCES courier.cpp flat_buffer.cpp gradients.cpp group.cpp input_stash.cpp layout.cpp loss_scaler.cpp
          optimizer.cpp rounding.cpp slots.cpp tile_sums.cpp weights.cpp
  USES models)
