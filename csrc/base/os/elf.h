// Checks a shared library before Linux loads it.
#pragma once

#include <string>

namespace mp::os {

// dlopen maps a file without checking its length, and dies on the first page that is missing.
// Throws std::invalid_argument with the reason.
void require_whole_elf(const std::string& path);

}  // namespace mp::os
