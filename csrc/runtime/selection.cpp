#include "runtime/selection.h"

#include <algorithm>

#include "runtime/text.h"

namespace mp {
namespace {

struct Requirement {
  std::string name, extends;
  std::vector<std::string> features;  // beyond those of `extends`
};

// Slowest first, each after the one that it extends.
std::vector<Requirement> requirements(const Cpu& cpu) {
  std::vector<Requirement> all = {
      {"portable", "", {}},
      {"avx2", "portable", {"avx2", "fma", "f16c"}},
      {"avx_vnni", "avx2", {"avx_vnni"}},
      {"avx512", "avx2", {"avx512f", "avx512bw", "avx512dq", "avx512vl"}},
      {"avx512_vnni", "avx512", {"avx512_vnni"}},
      {"avx512_bf16", "avx512_vnni", {"avx512_bf16"}},
  };
  // vdpbf16ps has twice the FMA rate on AMD, and half of it on Intel.
  if (cpu.vendor != "amd") std::rotate(all.begin() + 3, all.begin() + 5, all.begin() + 6);
  return all;
}

}  // namespace

std::vector<Candidate> rank_backends(const Cpu& cpu) {
  const std::vector<Requirement> all = requirements(cpu);
  std::vector<Candidate> ranked;
  for (auto backend = all.rbegin(); backend != all.rend(); ++backend) {
    std::vector<std::string> present;
    std::vector<std::string> missing;
    for (std::string name = backend->name; !name.empty();) {
      const auto& level = *std::find_if(all.begin(), all.end(),
                                        [&](const Requirement& r) { return r.name == name; });
      for (const std::string& feature : level.features) {
        (cpu.features.count(feature) != 0 ? present : missing).push_back(feature);
      }
      name = level.extends;
    }
    std::string reason = present.empty() ? "runs on any CPU" : "the CPU has " + join(present);
    if (!missing.empty()) reason = "the CPU or the system lacks " + join(missing);
    ranked.push_back({backend->name, backend->extends, missing.empty(), reason});
  }
  return ranked;
}

}  // namespace mp
