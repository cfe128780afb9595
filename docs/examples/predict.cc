// predict model.onnxtxt
#include <iostream>

#include "solder/runtime/predictor.h"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  solder::Predictor predictor = solder::create_predictor({.model_path = argv[1]});
  solder::Handle x = predictor.input("x");
  x.reshape({1, 2});
  x.copy_from_cpu(std::vector{0.5F, 1.0F});
  predictor.run();
  std::vector<float> y(2);
  predictor.output("y").copy_to_cpu(y);
  std::cout << y[0] << ' ' << y[1] << '\n';
}
