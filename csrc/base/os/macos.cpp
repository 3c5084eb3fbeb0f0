#if defined(__APPLE__)

#include <dlfcn.h>
#include <mach-o/dyld.h>
#include <sys/sysctl.h>

#include <algorithm>
#include <cstring>

#include "base/os.h"

namespace mp::os {
namespace {

// 0 for an unknown name. Some have 32 bits, which fill the low half.
int64_t system_value(const char* name) {
  int64_t value = 0;
  size_t size = sizeof(value);
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

}  // namespace

void prefer_huge_pages(void* /*buffer*/, int64_t /*bytes*/) {}

// Each library is bound to its own dependencies here, so a global search could find another's.
void* find_in_torch(const char* name) {
  for (uint32_t index = 0; const char* path = _dyld_get_image_name(index); ++index) {
    const char* const file = std::strrchr(path, '/');
    if (file != nullptr && std::strcmp(file, "/libtorch_cpu.dylib") == 0) {
      return find_symbol(dlopen(path, RTLD_LAZY | RTLD_NOLOAD), name);
    }
  }
  return nullptr;
}

void* find_in_system_openmp(const char* /*name*/) { return nullptr; }

// Of the fastest kind of core.
int64_t l2_bytes() {
  const int64_t sharers = std::max<int64_t>(system_value("hw.perflevel0.cpusperl2"), 1);
  return system_value("hw.perflevel0.l2cachesize") / sharers;
}

std::string request_amx_permission() { return "macOS does not support it"; }

void describe_arm(Cpu& cpu) {
  cpu.vendor = "apple";
  cpu.features.insert("neon");
  if (system_value("hw.optional.arm.FEAT_DotProd") != 0) cpu.features.insert("dotprod");
  if (system_value("hw.optional.arm.FEAT_I8MM") != 0) cpu.features.insert("i8mm");
  if (system_value("hw.optional.arm.FEAT_BF16") != 0) cpu.features.insert("bf16");
}

}  // namespace mp::os

#endif
