#include "base/cpu.h"

#include <algorithm>

#include "base/os.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace mp {
namespace {

#if defined(__x86_64__)

struct Leaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Zeros for a leaf that the CPU lacks.
Leaf cpuid(unsigned leaf, unsigned subleaf = 0) {
  Leaf result;
  __get_cpuid_count(leaf, subleaf, &result.eax, &result.ebx, &result.ecx, &result.edx);
  return result;
}

bool bit(uint64_t word, int index) { return ((word >> index) & 1U) != 0; }

// The register sets that the operating system saves.
unsigned saved_state() {
  if (!bit(cpuid(1).ecx, 27)) return 0;
  unsigned low = 0;
  unsigned high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

void detect_features(Cpu& cpu) {
  const unsigned signature = cpuid(0).ebx;
  if (signature == signature_INTEL_ebx) cpu.vendor = "intel";
  if (signature == signature_AMD_ebx) cpu.vendor = "amd";
  // Family 6, model 0xBE: the N100 and its kin, which have no other kind of core.
  if (cpu.vendor == "intel" && (cpuid(1).eax & 0xF0FF0U) == 0xB06E0U) cpu.core = "gracemont";

  const unsigned state = saved_state();
  const auto note = [&](const char* name, bool present, unsigned needed_state) {
    if (present && (state & needed_state) == needed_state) cpu.features.insert(name);
  };
  constexpr unsigned kYmm = 0x6;
  constexpr unsigned kZmm = 0xE6;
  constexpr unsigned kTiles = 0x60000;
  const Leaf basic = cpuid(1);
  const Leaf extended = cpuid(7);
  const Leaf further = extended.eax >= 1 ? cpuid(7, 1) : Leaf{};
  note("fma", bit(basic.ecx, 12), kYmm);
  note("f16c", bit(basic.ecx, 29), kYmm);
  note("avx2", bit(extended.ebx, 5), kYmm);
  note("avx_vnni", bit(further.eax, 4), kYmm);
  note("avx512f", bit(extended.ebx, 16), kZmm);
  note("avx512dq", bit(extended.ebx, 17), kZmm);
  note("avx512bw", bit(extended.ebx, 30), kZmm);
  note("avx512vl", bit(extended.ebx, 31), kZmm);
  note("avx512_vnni", bit(extended.ecx, 11), kZmm);
  note("avx512_bf16", bit(further.eax, 5), kZmm);
  note("amx_bf16", bit(extended.edx, 22), kTiles);
  note("amx_tile", bit(extended.edx, 24), kTiles);
  note("amx_int8", bit(extended.edx, 25), kTiles);
  if (cpu.features.count("amx_tile") != 0) {
    cpu.amx_refusal = os::request_amx_permission();
    if (cpu.amx_refusal.empty()) cpu.features.insert(kAmxPermission);
  }
}

#elif defined(__aarch64__)

void detect_features(Cpu& cpu) { os::describe_arm(cpu); }

#else

void detect_features(Cpu& /*cpu*/) {}

#endif

Cpu detect() {
  Cpu cpu;
  cpu.vendor = "other";
  detect_features(cpu);
  const int64_t l2_bytes = os::l2_bytes();
  if (l2_bytes > 0) cpu.l2_bytes = std::clamp<int64_t>(l2_bytes, 256 << 10, 2 << 20);
  return cpu;
}

}  // namespace

const Cpu& this_cpu() {
  static const Cpu cpu = detect();
  return cpu;
}

}  // namespace mp
