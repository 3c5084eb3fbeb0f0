#include "backends/plugins.h"

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <stdexcept>

#include "backends/entries.h"
#include "backends/verify/verify.h"
#include "base/os.h"
#include "base/text.h"

namespace mp {
namespace {

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::invalid_argument(problem);
}

void* open_library(const std::string& path) {
  // A library linked with -ffast-math turns subnormals off for the thread that loads it.
  std::fenv_t environment;
  std::fegetenv(&environment);
  void* library = os::open_library(path);
  std::fesetenv(&environment);
  return library;
}

bool is_valid_name(const char* name) {
  constexpr char kLetters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  if (name == nullptr) return false;
  const size_t length = std::strspn(name, kLetters);
  return length >= 1 && length <= 64 && name[length] == '\0';
}

}  // namespace

mp_backend read_plugin(const std::string& path) {
  void* entry_point = os::find_symbol(open_library(path), "mp_plugin_backend");
  if (entry_point == nullptr) throw std::invalid_argument("it does not export mp_plugin_backend");
  const mp_backend* given = reinterpret_cast<decltype(&mp_plugin_backend)>(entry_point)();
  if (given == nullptr) {
    throw std::invalid_argument("mp_plugin_backend returned NULL, so it cannot run here");
  }
  require(given->abi_version == MP_ABI_VERSION,
          "its ABI version is " + std::to_string(given->abi_version) + ", not " +
              std::to_string(MP_ABI_VERSION) + ": rebuild it against this mixprec's header");
  require(given->size >= kTableHeaderBytes && given->size % sizeof(void*) == 0,
          "its table's size is " + std::to_string(given->size) + ": set it to sizeof(mp_backend)");
  mp_backend table{};
  std::memcpy(&table, given, std::min<size_t>(given->size, sizeof(table)));
  table.size = sizeof(table);
  require(is_valid_name(table.name), "its name must be 1 to 64 letters, digits, '_', '-' or '.'");
  const std::vector<std::string> problems = malformed_fields(table);
  require(problems.empty(), join(problems));
  return table;
}

}  // namespace mp
