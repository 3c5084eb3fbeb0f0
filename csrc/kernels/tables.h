// The built-in tables: the only symbols that kernel files export.
#pragma once

#include "mixprec/kernels.h"

extern "C" {
extern const mp_backend mp_backend_portable;
extern const mp_backend mp_backend_avx2;
extern const mp_backend mp_backend_avx_vnni;
extern const mp_backend mp_backend_avx512;
extern const mp_backend mp_backend_avx512_vnni;
extern const mp_backend mp_backend_avx512_bf16;
extern const mp_backend mp_backend_amx;
extern const mp_backend mp_backend_neon;
extern const mp_backend mp_backend_neon_dotprod;
extern const mp_backend mp_backend_neon_i8mm;
extern const mp_backend mp_backend_neon_bf16;
}

namespace mp {

static constexpr mp_backend empty_table(const char* name) {
  mp_backend table{};
  table.abi_version = MP_ABI_VERSION;
  table.size = sizeof(mp_backend);
  table.name = name;
  return table;
}

// A backend that adds multiply units, and borrows all else from the one that it extends.
static constexpr mp_backend extension_table(const char* name,
                                            const mp_gemm_kernel* mp_backend::* entry,
                                            const mp_gemm_kernel* kernel,
                                            const mp_codes_kernel* gemm_codes = nullptr) {
  mp_backend table = empty_table(name);
  table.*entry = kernel;
  table.gemm_codes = gemm_codes;
  return table;
}

static constexpr mp_backend extension_table(const char* name, const mp_codes_kernel* gemm_codes) {
  return extension_table(name, &mp_backend::gemm_f32, nullptr, gemm_codes);
}

}  // namespace mp
