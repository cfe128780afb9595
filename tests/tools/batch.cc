// The `solder` program, run many times in one process: most of a small run is its start.
//
// Each line of stdin is one command's arguments, with tabs between. Each answer on stdout is the
// exit status, a space, what the command printed, and a null character.
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): the linker's names.
extern "C" int __real_main(int argc, char** argv);
extern "C" int __wrap_main();
// NOLINTEND(readability-identifier-naming)

namespace {

int run(const std::string& line) {
  std::vector<std::string> words = {"solder"};
  std::istringstream fields(line);
  for (std::string word; std::getline(fields, word, '\t');) words.push_back(word);
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  return __real_main(static_cast<int>(words.size()), arguments.data());
}

}  // namespace

int __wrap_main() {
  std::ostream answers(std::cout.rdbuf());
  std::streambuf* const errors = std::cerr.rdbuf();
  for (std::string line; std::getline(std::cin, line);) {
    std::stringbuf printed;
    std::cout.rdbuf(&printed);
    std::cerr.rdbuf(&printed);
    const int status = run(line);
    std::cout.rdbuf(answers.rdbuf());
    std::cerr.rdbuf(errors);
    answers << status << ' ' << printed.view() << '\0' << std::flush;
  }
  return 0;
}
