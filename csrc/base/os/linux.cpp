#if defined(__linux__)

#include <dlfcn.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "base/os.h"
#include "base/os/caches.h"

namespace mp::os {

void prefer_huge_pages(void* buffer, int64_t bytes) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(buffer) % kHugePage);
  const int64_t length = (bytes - skipped) / kHugePage * kHugePage;
  if (length > 0) madvise(static_cast<char*>(buffer) + skipped, length, MADV_HUGEPAGE);
}

void* find_in_torch(const char* name) {
  // In the order in which torch's own calls are bound, so that a preloaded library comes first.
  if (void* found = dlsym(RTLD_DEFAULT, name)) return found;
  return find_symbol(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), name);
}

void* find_in_system_openmp(const char* name) {
  return find_symbol(dlopen("libgomp.so.1", RTLD_LAZY), name);
}

int64_t l2_bytes() {
  int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return bytes > 0 ? bytes : listed_l2_bytes();
}

#if defined(__x86_64__)

// Linux makes room for tiles in signal frames only on request.
std::string request_amx_permission() {
  constexpr int64_t kReadPermissions = 0x1022;
  constexpr int64_t kRequestPermission = 0x1023;
  constexpr int64_t kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) != 0) {
    if (errno == ENOSPC) return "a thread's alternate signal stack is too small for tiles";
    if (errno == EINVAL) return "the request is unknown to this kernel (it needs Linux 5.16)";
    return std::string("arch_prctl failed: ") + std::strerror(errno);
  }
  uint64_t granted = 0;
  if (syscall(SYS_arch_prctl, kReadPermissions, &granted) != 0 || (granted >> kTileData & 1) == 0) {
    return "the request succeeded but granted nothing";
  }
  return "";
}

#elif defined(__aarch64__)

void describe_arm(Cpu& cpu) {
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

#endif

}  // namespace mp::os

#endif
