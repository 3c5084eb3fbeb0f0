// The kernel tables that are linked in.
#pragma once

#include <vector>

#include "mixprec/kernels.h"

namespace mp {

// Those of this architecture, whether or not this CPU can run them.
std::vector<const mp_backend*> built_in_tables();

}  // namespace mp
