#if defined(__linux__)

#include "base/os/elf.h"

#include <elf.h>

#include <cstring>
#include <fstream>
#include <stdexcept>

namespace mp::os {

void require_whole_elf(const std::string& path) {
  const auto require = [](bool condition, const std::string& problem) {
    if (!condition) throw std::invalid_argument(problem);
  };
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

}  // namespace mp::os

#endif
