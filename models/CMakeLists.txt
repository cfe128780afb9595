solder_layer(models src/feed_forward.cc)
target_link_libraries(solder_models PUBLIC solder::ir)
