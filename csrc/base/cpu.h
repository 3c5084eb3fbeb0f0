// What the CPU and the operating system allow.
#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace mp {

// Counts as a feature: the first use of a tile without it would kill the process.
constexpr const char* kAmxPermission = "amx_permission";

struct Cpu {
  std::string vendor;  // "intel", "amd", "arm", "apple" or "other"
  std::string core;    // "gracemont" or "oryon", which are slow at something; otherwise empty
  std::set<std::string> features;
  std::string amx_refusal;  // why a CPU with AMX did not get the permission
  int64_t l2_bytes = int64_t{512} << 10;
};

const Cpu& this_cpu();

}  // namespace mp
