// What the CPU and the operating system allow.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace mp {

struct Cpu {
  std::string vendor;  // "intel", "amd", "arm", "apple" or "other"
  std::set<std::string> features;
  int64_t l2_bytes = int64_t{512} << 10;
};

const Cpu& this_cpu();

}  // namespace mp
