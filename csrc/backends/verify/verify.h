// Checks a kernel table against the contract in mixprec/kernels.h.
// This folder needs only the standard library and the portable table, so it also runs in the
// static programs that emulators load.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "mixprec/kernels.h"

namespace mp {

enum class Effort : uint8_t {
  kQuick,     // a few milliseconds
  kThorough,  // every edge size; buffers end at a guard page, so an overrun ends the process
};

// Checks each entry that is not null. A failure reads "entry: case: what was wrong".
std::vector<std::string> verify(const mp_backend& table, Effort effort,
                                const std::string& only = "");

// The GEMM kernels' fields that are missing or out of range. It runs no kernel.
std::vector<std::string> malformed_fields(const mp_backend& table);

}  // namespace mp
