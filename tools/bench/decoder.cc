// Solder decoding from C++, as a contestant: solder_bench_decoder MODEL TOKENS OUT THREADS
//
// It talks like worker.cc. A step is a prompt of 8 and so many tokens in all as decoding.py has
// written to TOKENS. The last logits go to OUT, and its greeting is the process's resident bytes.
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <iostream>
#include <iterator>

#include "solder/ir/file.h"
#include "solder/runtime/predictor.h"

namespace {

constexpr int64_t kPrompt = 8;

solder::ExternalData generate(solder::Predictor& predictor, const std::vector<int64_t>& tokens) {
  for (const std::string& name : predictor.input_names()) {
    if (!name.starts_with("past_")) continue;
    solder::Handle past = predictor.input(name);
    past.reshape({1, past.shape()[1], 0, past.shape()[3]});
    past.copy_from_cpu(std::vector<float>());
  }
  const std::vector<int64_t> ones(tokens.size(), 1);
  solder::Handle ids = predictor.input("input_ids"), mask = predictor.input("attention_mask");
  for (int64_t done = 0, total = kPrompt; total <= std::ssize(tokens); done = total++) {
    ids.share_external_data({&tokens[done], solder::DType::int64, {1, total - done}});
    mask.share_external_data({ones.data(), solder::DType::int64, {1, total}});
    predictor.run();
  }
  return predictor.output("output").in_place();
}

int64_t resident_bytes() {
  int64_t mapped = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  solder::Predictor predictor =
      solder::create_predictor({.model_path = argv[1], .threads = std::stoi(argv[4])});
  for (const std::string& name : predictor.output_names()) {
    if (name.starts_with("present_"))
      predictor.carry({{name, "past" + name.substr(name.find('_'))}});
  }
  std::ifstream file(argv[2]);
  const std::vector<int64_t> tokens(std::istream_iterator<int64_t>(file), {});
  const solder::ExternalData logits = generate(predictor, tokens);
  solder::write_file(argv[3], {static_cast<const char*>(logits.data),
                               solder::byte_size(logits.dtype, logits.sizes)});
  std::cout << resident_bytes() << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line); std::cout << '\n' << std::flush) {
    for (int step = std::stoi(line); step > 0; --step) {
      const auto start = std::chrono::steady_clock::now();
      generate(predictor, tokens);
      const auto elapsed = std::chrono::steady_clock::now() - start;
      std::cout << std::chrono::duration<double, std::milli>(elapsed).count() << ' ';
    }
  }
}
