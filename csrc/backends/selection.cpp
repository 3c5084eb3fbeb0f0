#include "backends/selection.h"

#include <algorithm>

#include "base/text.h"

namespace mp {
namespace {

struct Requirement {
  std::string name, extends;
  std::vector<std::string> features;  // beyond those of `extends`
  std::string merit;                  // why it ranks where it does
};

auto find(std::vector<Requirement>& all, const std::string& name) {
  return std::find_if(all.begin(), all.end(), [&](const Requirement& r) { return r.name == name; });
}

// Moves a backend down to just behind another.
void demote(std::vector<Requirement>& all, const std::string& name, const std::string& behind,
            const std::string& why) {
  const auto backend = find(all, name);
  backend->merit = "it trails " + behind + ", since " + why;
  std::rotate(backend, backend + 1, find(all, behind) + 1);
}

// The published peak rates here are from github.com/pigirons/cpufp. In GOPS, SMMLA and SDOT reach
// 347 and 426 on an M2 Max, about the same on an M4 Max, and 442 and 511 on a Snapdragon X Elite.
bool smmla_is_slow(const Cpu& cpu) { return cpu.vendor == "apple" || cpu.core == "oryon"; }

// vpdpwssd and FMA both reach 57.4 on an N150.
bool int16_is_slow(const Cpu& cpu) { return cpu.core == "gracemont"; }

// Arm's bf16 and int8 extensions come in any mixture, so neon_bf16 builds on the best that is
// there.
std::string best_neon_int8(const Cpu& cpu, const LeftOut& left_out) {
  const auto has = [&](const std::string& feature) {
    return cpu.features.count(feature) != 0 && left_out.count("neon_" + feature) == 0;
  };
  if (has("i8mm") && !(smmla_is_slow(cpu) && has("dotprod"))) return "neon_i8mm";
  return has("dotprod") ? "neon_dotprod" : "neon";
}

// Fastest first.
std::vector<Requirement> requirements(const Cpu& cpu, const LeftOut& left_out) {
  std::vector<Requirement> all = {
      {"amx",
       "avx512_bf16",
       {"amx_tile", "amx_bf16", "amx_int8", kAmxPermission},
       "bf16 and int8 tiles outrun every vector unit"},
      {"avx512_bf16", "avx512_vnni", {"avx512_bf16"}, "vdpbf16ps has twice the FMA rate on AMD"},
      {"avx512_vnni", "avx512", {"avx512_vnni"}, "vpdpwssd does in one step what takes avx512 two"},
      {"avx512",
       "avx2",
       {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
       "its vectors are twice as wide as those of avx2"},
      {"avx_vnni", "avx2", {"avx_vnni"}, "vpdpwssd does in one step what takes avx2 two"},
      {"avx2", "portable", {"avx2", "fma", "f16c"}, "it adds FMA and the block-integer route"},
      {"neon_bf16",
       best_neon_int8(cpu, left_out),
       {"bf16"},
       "BFMMLA has up to four times the FMA rate"},
      {"neon_i8mm", "neon", {"i8mm"}, "SMMLA has up to twice the rate of SDOT"},
      {"neon_dotprod", "neon", {"dotprod"}, "SDOT does in one step what takes neon four"},
      {"neon", "portable", {"neon"}, "it adds FMA and fp16 conversions"},
      {"portable", "", {}, "it comes last, since it uses no special instruction"},
  };
  if (cpu.vendor != "amd") {
    demote(all, "avx512_bf16", "avx512", "vdpbf16ps has half the FMA rate on Intel");
  }
  if (cpu.vendor == "apple") demote(all, "neon_bf16", "neon", "BFMMLA is slower than FMA on Apple");
  if (smmla_is_slow(cpu)) {
    demote(all, "neon_i8mm", "neon_dotprod", "SMMLA is no faster than SDOT on this CPU");
  }
  if (int16_is_slow(cpu)) {
    const std::string floats = "; bf16 and fp8 use FMA, since int16 is no faster on Gracemont";
    find(all, "avx_vnni")->merit = "vpdpbusd does in one step what takes avx2 three" + floats;
    find(all, "avx2")->merit = "it adds FMA" + floats;
  }
  return all;
}

// Peak rates of the usual core for each backend, from the instructions' published throughputs.
Rates rates_of(const std::string& name) {
  if (name == "amx") return {32, 64, 512, 1024, 0.6};
  if (name == "avx512_bf16" || name == "avx512_vnni") return {32, 64, 64, 128, 0.6};
  if (name == "avx512") return {32, 48, 0, 48, 0.6};
  if (name == "avx_vnni") return {16, 32, 0, 64, 1};
  if (name == "avx2") return {16, 29, 0, 29, 1};
  if (name == "neon_bf16" || name == "neon_i8mm") return {16, 0, 48, 96, 1.2};
  if (name == "neon_dotprod") return {16, 0, 0, 56, 1.2};
  return name == "neon" ? Rates{16, 0, 0, 12, 1.2} : Rates{6, 0, 0, 6, 2};
}

std::string explain_missing(const Cpu& cpu, std::vector<std::string> missing) {
  if (missing == std::vector<std::string>{kAmxPermission}) {
    return "the system refused permission to use AMX" +
           (cpu.amx_refusal.empty() ? "" : ": " + cpu.amx_refusal);
  }
  // It is not asked for where the rest is missing.
  missing.erase(std::remove(missing.begin(), missing.end(), kAmxPermission), missing.end());
  return "the CPU or the system lacks " + join(missing);
}

}  // namespace

std::vector<Candidate> rank_backends(const Cpu& cpu, const LeftOut& left_out) {
  std::vector<Requirement> all = requirements(cpu, left_out);
  std::vector<Candidate> ranked;
  for (const Requirement& backend : all) {
    std::vector<std::string> missing;
    std::string problem;
    for (auto level = find(all, backend.name); level != all.end();
         level = find(all, level->extends)) {
      for (const std::string& feature : level->features) {
        if (cpu.features.count(feature) == 0) missing.push_back(feature);
      }
      if (problem.empty() && left_out.count(level->name) != 0) {
        problem = level->name + " was left out of this build, since " + left_out.at(level->name);
      }
    }
    if (!missing.empty()) problem += (problem.empty() ? "" : "; ") + explain_missing(cpu, missing);
    const std::string basis =
        backend.features.empty() ? "runs on any CPU" : "the CPU has " + join(backend.features);
    ranked.push_back({backend.name, backend.extends, problem.empty(),
                      problem.empty() ? basis + "; " + backend.merit : problem, int16_is_slow(cpu),
                      rates_of(backend.name)});
  }
  return ranked;
}

std::vector<Candidate> rank_backends() { return rank_backends(this_cpu(), left_out_backends()); }

}  // namespace mp
