// How work is shared among threads: each part is done once, and no thread gets far more.
#pragma once

#include "backends/context.h"

namespace mp {

constexpr int kMaxThreads = 128;

// Returns the least balance that it saw: the mean thread's work over the busiest one's.
double check_sharing(const Context& context);

}  // namespace mp
