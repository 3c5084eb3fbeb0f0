// What Linux and macOS share.
#if !defined(_WIN32)

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <stdexcept>

#include "base/os.h"
#include "base/os/elf.h"

namespace mp::os {
namespace {

std::atomic<bool> forked{false};
[[maybe_unused]] const int kWatchingForks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

}  // namespace

void* allocate(size_t bytes, size_t alignment) {
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, bytes) != 0) throw std::bad_alloc();
  return memory;
}

void release(void* memory) { std::free(memory); }

int64_t page_bytes() {
  static const int64_t bytes = sysconf(_SC_PAGESIZE);
  return bytes;
}

bool set_guard_page(void* page, bool guards) {
  return mprotect(page, page_bytes(), guards ? PROT_NONE : PROT_READ | PROT_WRITE) == 0;
}

bool is_forked() { return forked; }

void* open_library(const std::string& path) {
#if defined(__linux__)
  require_whole_elf(path);
#endif
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw std::invalid_argument(std::string("dlopen says: ") + dlerror());
  return library;
}

void* find_symbol(void* library, const char* name) {
  return library != nullptr ? dlsym(library, name) : nullptr;
}

}  // namespace mp::os

#endif
