// What one call runs with.
#pragma once

#include <vector>

#include "backends/backends.h"

namespace mp {

// One product that ran, for `report`.
struct Trace {
  std::string kernel, backend, reason;
  double redone;  // the share of outputs that were computed again with FMA
};

struct Context {
  const Backend& backend;
  int threads = 1;
  bool exact = false;
  std::vector<Trace>* traces = nullptr;
};

}  // namespace mp
