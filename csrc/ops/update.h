// Fused optimizer steps.
#pragma once

#include <vector>

#include "backends/context.h"

namespace mp {

// One moment at 8 bits, in whole blocks. See mp_moments_args.
struct MomentCodes {
  uint8_t* codes = nullptr;
  float* tops = nullptr;
};

struct Update {
  mp_update_args args;
  MomentCodes mean, square;  // if they are given, they stand in for both of those in `args`
};

// Shares the updates of many tensors among the threads. No result depends on their number.
void update_all(const Context& context, const std::vector<Update>& updates);

}  // namespace mp
