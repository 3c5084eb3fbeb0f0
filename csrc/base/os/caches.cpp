#include "base/os/caches.h"

#include <cstdlib>
#include <fstream>

#include "base/arithmetic.h"

namespace mp::os {
namespace {

// Empty if the file is missing.
std::string first_word(const std::string& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

// The mask is hexadecimal, with commas.
int64_t count_cpus(const std::string& mask) {
  int64_t count = 0;
  for (const char digit : mask) {
    const char text[] = {digit, '\0'};
    count += __builtin_popcountl(std::strtoul(text, nullptr, 16));
  }
  return count;
}

}  // namespace

int64_t listed_l2_bytes(const std::string& folder) {
  for (int index = 0;; ++index) {
    const std::string cache = folder + "/index" + std::to_string(index) + "/";
    const std::string level = first_word(cache + "level");
    if (level.empty()) return 0;
    if (level != "2" || first_word(cache + "type") == "Instruction") continue;
    int32_t kibibytes = 0;  // Linux writes "1024K"
    if (!(std::ifstream(cache + "size") >> kibibytes) || kibibytes < 0) return 0;
    return int64_t{kibibytes} * 1024 / max(1, count_cpus(first_word(cache + "shared_cpu_map")));
  }
}

}  // namespace mp::os
