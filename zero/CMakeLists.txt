zerotrain_layer(zero
  SOURCES gradients.cpp layout.cpp loss_scaler.cpp optimizer.cpp slots.cpp weights.cpp
  USES models)
