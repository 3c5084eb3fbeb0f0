#if defined(_WIN32)

#include <malloc.h>
#include <windows.h>

#include <filesystem>
#include <new>
#include <stdexcept>
#include <system_error>
#include <vector>

#include "base/os.h"

namespace mp::os {

void* allocate(size_t bytes, size_t alignment) {
  void* memory = _aligned_malloc(bytes, alignment);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void release(void* memory) { _aligned_free(memory); }

int64_t page_bytes() { return 4096; }

bool set_guard_page(void* page, bool guards) {
  DWORD before = 0;
  return VirtualProtect(page, page_bytes(), guards ? PAGE_NOACCESS : PAGE_READWRITE, &before) != 0;
}

// Large pages need a privilege that users lack.
void prefer_huge_pages(void* /*buffer*/, int64_t /*bytes*/) {}

bool is_forked() { return false; }

void* open_library(const std::string& path) {
  const std::filesystem::path file = std::filesystem::u8path(path);
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // Or a damaged file would open a dialog.
  // Its own libraries may lie beside it, and are never taken from the working directory.
  HMODULE library = LoadLibraryExW(
      file.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR | LOAD_LIBRARY_SEARCH_DEFAULT_DIRS);
  const auto error = static_cast<int>(GetLastError());
  SetThreadErrorMode(mode, nullptr);
  if (library != nullptr) return library;
  if (error == ERROR_BAD_EXE_FORMAT) throw std::invalid_argument("it is not a whole 64-bit DLL");
  throw std::invalid_argument("Windows says: " + std::system_category().message(error));
}

void* find_symbol(void* library, const char* name) {
  if (library == nullptr) return nullptr;
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

void* find_in_torch(const char* name) {
  return find_symbol(GetModuleHandleW(L"torch_cpu.dll"), name);
}

void* find_in_system_openmp(const char* /*name*/) { return nullptr; }

int64_t l2_bytes() {
  DWORD bytes = 0;
  GetLogicalProcessorInformation(nullptr, &bytes);
  std::vector<SYSTEM_LOGICAL_PROCESSOR_INFORMATION> parts(
      bytes / sizeof(SYSTEM_LOGICAL_PROCESSOR_INFORMATION));
  if (GetLogicalProcessorInformation(parts.data(), &bytes) == 0) return 0;
  // The whole cache, as glibc gives it on x86, so that both systems block products alike.
  for (const auto& part : parts) {
    if (part.Relationship == RelationCache && part.Cache.Level == 2) return part.Cache.Size;
  }
  return 0;
}

// A Windows that saves tiles enables them for a thread when it first uses one.
std::string request_amx_permission() { return ""; }

}  // namespace mp::os

#endif
