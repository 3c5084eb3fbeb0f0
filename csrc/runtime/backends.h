// The backends of this process, and the one in use.
#pragma once

#include <string>
#include <vector>

#include "mixprec/kernels.h"

namespace mp {

// A table with its gaps filled. Only gemm_i16 and gemm_bf16 may still be null.
struct Backend : mp_backend {
  std::string reason;
};

// The usable backends, best first.
std::vector<const Backend*> usable_backends();

const Backend& current_backend();

// An empty name restores the automatic choice. Throws std::invalid_argument if it is unusable.
void select_backend(const std::string& name);

}  // namespace mp
