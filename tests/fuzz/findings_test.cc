// Each file in findings/ once crashed or hung a fuzz target. It is named TARGET-WHAT.OUTCOME.
#include "fuzz/targets.h"
#include "solder/ir/file.h"
#include "support/support.h"

namespace solder::test {
namespace {

TEST(Fuzz, EachFindingIsAcceptedOrRefused) {
  int count = 0;
  for (const std::filesystem::path& file :
       std::filesystem::directory_iterator(source_path("tests/fuzz/findings"))) {
    const std::string name = file.filename();
    const fuzz::Target target = fuzz::target_named(name.substr(0, name.find('-')));
    EXPECT_EQ(fuzz::feed(target, read_file(file)) ? ".accepted" : ".refused", file.extension())
        << name;
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace
}  // namespace solder::test
