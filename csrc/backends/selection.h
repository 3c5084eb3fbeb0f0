// Which built-in backends a CPU can run, and in what order of speed. A pure function of the
// CPU's description, so it can be tested for machines that are not at hand.
#pragma once

#include <string>
#include <vector>

#include "backends/built_in.h"
#include "backends/rates.h"
#include "base/cpu.h"

namespace mp {

struct Candidate {
  std::string name;
  std::string extends;  // the backend that supplies the entries that this one leaves out
  bool usable;
  std::string reason;
  bool avoids_int16;  // the block-integer route would be slower than FMA
  Rates rates;
};

// Best first.
std::vector<Candidate> rank_backends(const Cpu& cpu, const LeftOut& left_out);

// The same for this CPU and this build.
std::vector<Candidate> rank_backends();

}  // namespace mp
