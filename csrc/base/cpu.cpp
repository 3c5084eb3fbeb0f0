#include "base/cpu.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/caches.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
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

// Linux makes room for tiles in signal frames only on request. The grant covers every thread.
// Returns why it was refused, or nothing.
std::string request_amx_permission() {
#if defined(__linux__)
  constexpr int64_t kReadPermissions = 0x1022;
  constexpr int64_t kRequestPermission = 0x1023;
  constexpr int64_t kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    if (errno == ENOSPC) return "a thread's alternate signal stack is too small for tiles";
    if (errno == EINVAL) return "the request is unknown to this kernel (it needs Linux 5.16)";
    return std::string("arch_prctl failed: ") + std::strerror(errno);
  }
  uint64_t granted = 0;
  if (syscall(SYS_arch_prctl, kReadPermissions, &granted) != 0 || !bit(granted, kTileData)) {
    return "the request succeeded but granted nothing";
  }
  return "";
#else
  return "it can be requested on Linux only";
#endif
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
    cpu.amx_refusal = request_amx_permission();
    if (cpu.amx_refusal.empty()) cpu.features.insert(kAmxPermission);
  }
}

#elif defined(__aarch64__) && defined(__linux__)

void detect_features(Cpu& cpu) {
  // Spelled out, since older system headers lack some of them.
  constexpr uint64_t kHasNeon = 1U << 1;
  constexpr uint64_t kCanReadId = 1U << 11;
  constexpr uint64_t kHasDotprod = 1U << 20;
  constexpr uint64_t kHasI8mm = 1U << 13;  // in the second word
  constexpr uint64_t kHasBf16 = 1U << 14;  // likewise
  constexpr uint64_t kApple = 0x61;
  constexpr uint64_t kOryon = 0x51000010;  // implementer 0x51 (Qualcomm), part 0x001
  const uint64_t capabilities = getauxval(AT_HWCAP);
  uint64_t id = 0;
  if ((capabilities & kCanReadId) != 0) asm volatile("mrs %0, midr_el1" : "=r"(id));
  cpu.vendor = ((id >> 24) & 0xFF) == kApple ? "apple" : "arm";
  if ((id & 0xFF00FFF0U) == kOryon) cpu.core = "oryon";
  if ((capabilities & kHasNeon) != 0) cpu.features.insert("neon");
  if ((capabilities & kHasDotprod) != 0) cpu.features.insert("dotprod");
  if ((getauxval(AT_HWCAP2) & kHasI8mm) != 0) cpu.features.insert("i8mm");
  if ((getauxval(AT_HWCAP2) & kHasBf16) != 0) cpu.features.insert("bf16");
}

#elif defined(__aarch64__) && defined(__APPLE__)

bool has(const char* name) {
  int present = 0;
  size_t size = sizeof(present);
  return sysctlbyname(name, &present, &size, nullptr, 0) == 0 && present != 0;
}

void detect_features(Cpu& cpu) {
  cpu.vendor = "apple";
  cpu.features.insert("neon");
  if (has("hw.optional.arm.FEAT_DotProd")) cpu.features.insert("dotprod");
  if (has("hw.optional.arm.FEAT_I8MM")) cpu.features.insert("i8mm");
  if (has("hw.optional.arm.FEAT_BF16")) cpu.features.insert("bf16");
}

#else

void detect_features(Cpu& /*cpu*/) {}

#endif

Cpu detect() {
  Cpu cpu;
  cpu.vendor = "other";
  detect_features(cpu);
  int64_t l2_bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  l2_bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  if (l2_bytes <= 0) l2_bytes = listed_l2_bytes();
  if (l2_bytes > 0) cpu.l2_bytes = std::clamp<int64_t>(l2_bytes, 256 << 10, 2 << 20);
  return cpu;
}

}  // namespace

const Cpu& this_cpu() {
  static const Cpu cpu = detect();
  return cpu;
}

}  // namespace mp
