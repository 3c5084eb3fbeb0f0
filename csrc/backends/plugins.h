// Reads a kernel table from a shared library.
#pragma once

#include <string>

#include "mixprec/kernels.h"

namespace mp {

// The table has this build's size, with null for entries that the plug-in does not know.
// Throws std::invalid_argument with the reason, which leaves out the path.
mp_backend read_plugin(const std::string& path);

}  // namespace mp
