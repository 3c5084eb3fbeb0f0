// Lets a plug-in's `epilogue`, `gemm_i8` and `finish_i8` stand in for the entries that replaced
// them.
#pragma once

#include "backends/backends.h"

namespace mp {

void run_sink(const Backend& backend, const mp_sink_args& args);

// Whether a plug-in has an output stage that the bf16 kernel's own would bypass.
inline bool owns_sink_alone(const Backend& backend) {
  return backend.epilogue != nullptr ||
         (!backend.borrows(Entry::sink) && backend.borrows(Entry::direct_bf16));
}

// All of it but `multiply` may be called.
mp_codes_kernel codes_kernel(const Backend& backend);

void multiply_codes(const Backend& backend, const mp_multiply_codes_args& args);

}  // namespace mp
