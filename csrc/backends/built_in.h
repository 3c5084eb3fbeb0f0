// The kernel tables that are linked in.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "mixprec/kernels.h"

namespace mp {

// Those of this architecture, whether or not this CPU can run them.
std::vector<const mp_backend*> built_in_tables();

// The backends of this architecture that could not be built, and why.
using LeftOut = std::map<std::string, std::string>;
LeftOut left_out_backends();

}  // namespace mp
