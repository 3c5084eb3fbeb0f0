// Fused optimizer steps.
#pragma once

#include <vector>

#include "backends/context.h"

namespace mp {

// Shares the updates of many tensors among the threads. No result depends on their number.
void update_all(const Context& context, const std::vector<mp_update_args>& updates);

}  // namespace mp
