// Runs the thorough checks on the table of the plug-in that the argument names.
#include <dlfcn.h>

#include <cstdio>

#include "backends/verify/verify.h"

int main(int count, char** arguments) {
  void* library = count == 2 ? dlopen(arguments[1], RTLD_NOW) : nullptr;
  void* entry = library != nullptr ? dlsym(library, "mp_plugin_backend") : nullptr;
  if (entry == nullptr) {
    std::puts(count == 2 ? dlerror() : "usage: check_plugin FILE");
    return 2;
  }
  const mp_backend& table = *reinterpret_cast<const mp_backend* (*)()>(entry)();
  const std::vector<std::string> failures = mp::verify(table, mp::Effort::kThorough);
  for (const std::string& failure : failures) std::puts(failure.c_str());
  if (failures.empty()) std::printf("%s passed\n", table.name);
  return failures.empty() ? 0 : 1;
}
