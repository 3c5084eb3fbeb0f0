#include "runtime/built_in.h"

#include "kernels/tables.h"

namespace mp {

std::vector<const mp_backend*> built_in_tables() {
#if defined(__x86_64__)
  return {&mp_backend_portable, &mp_backend_avx2,        &mp_backend_avx_vnni,
          &mp_backend_avx512,   &mp_backend_avx512_vnni, &mp_backend_avx512_bf16,
          &mp_backend_amx};
#elif defined(__aarch64__)
  return {&mp_backend_portable, &mp_backend_neon, &mp_backend_neon_dotprod, &mp_backend_neon_i8mm,
          &mp_backend_neon_bf16};
#else
  return {&mp_backend_portable};
#endif
}

}  // namespace mp
