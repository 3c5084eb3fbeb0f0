#include "base/openmp.h"

#include <dlfcn.h>

#include <stdexcept>

namespace mp {
namespace {

constexpr const char* kParallelSymbol = "GOMP_parallel";

// Searches the library and all that it needs. It stays loaded.
void* parallel_in(const char* library, int flags) {
  void* handle = dlopen(library, RTLD_LAZY | flags);
  return handle != nullptr ? dlsym(handle, kParallelSymbol) : nullptr;
}

void* find_parallel() {
  // In the order in which torch's own calls are bound, so that a preloaded runtime comes first.
  if (void* found = dlsym(RTLD_DEFAULT, kParallelSymbol)) return found;
  if (void* found = parallel_in("libtorch_cpu.so", RTLD_NOLOAD)) return found;
  if (void* found = parallel_in("libgomp.so.1", 0)) return found;
  throw std::runtime_error(
      "mixprec needs an OpenMP runtime, but this torch has none and libgomp.so.1 was not found: "
      "install the system's libgomp");
}

}  // namespace

OpenMpParallel openmp_parallel() {
  static const auto parallel = reinterpret_cast<OpenMpParallel>(find_parallel());
  return parallel;
}

}  // namespace mp
