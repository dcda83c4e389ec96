zerotrain_layer(pricing SOURCES hardware.cpp prices.cpp)
