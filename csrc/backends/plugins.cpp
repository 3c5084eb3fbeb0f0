#include "backends/plugins.h"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cfenv>
#include <cstring>
#include <fstream>
#include <stdexcept>

#include "backends/entries.h"
#include "backends/verify/verify.h"
#include "base/text.h"

namespace mp {
namespace {

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::invalid_argument(problem);
}

// dlopen maps a file without checking its length, and dies on the first page that is missing.
void require_whole_library(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  require(file.good(), "it cannot be read");
  const auto length = static_cast<uint64_t>(file.tellg());
  const auto holds = [&](uint64_t offset, uint64_t bytes) {
    return offset <= length && bytes <= length - offset;
  };
  const auto read = [&](uint64_t offset, auto& record) {
    return holds(offset, sizeof(record)) && file.seekg(static_cast<std::streamoff>(offset)) &&
           file.read(reinterpret_cast<char*>(&record), sizeof(record));
  };
  Elf64_Ehdr header{};
  require(read(0, header) && std::memcmp(header.e_ident, ELFMAG, SELFMAG) == 0 &&
              header.e_ident[EI_CLASS] == ELFCLASS64 && header.e_type == ET_DYN,
          "it is not a 64-bit ELF shared library");
  const std::string damaged = "it is truncated or damaged";
  for (uint64_t i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment{};
    require(read(header.e_phoff + i * sizeof(segment), segment) &&
                holds(segment.p_offset, segment.p_filesz),
            damaged);
  }
  // The section table comes last, so it also shows a copy that ends in zeros.
  if (header.e_shstrndx != SHN_UNDEF && header.e_shstrndx < header.e_shnum) {
    Elf64_Shdr names{};
    require(holds(header.e_shoff, header.e_shnum * sizeof(names)) &&
                read(header.e_shoff + header.e_shstrndx * sizeof(names), names) &&
                names.sh_type == SHT_STRTAB,
            damaged);
  }
}

void* open_library(const std::string& path) {
  // A library linked with -ffast-math turns subnormals off for the thread that loads it.
  std::fenv_t environment;
  std::fegetenv(&environment);
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::fesetenv(&environment);
  if (library == nullptr) throw std::invalid_argument(std::string("dlopen says: ") + dlerror());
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
  require_whole_library(path);
  void* entry_point = dlsym(open_library(path), "mp_plugin_backend");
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
