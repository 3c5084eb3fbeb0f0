#include "backends/built_in.h"

#include "kernels/tables.h"

namespace mp {

// kernels/kernels.cmake writes the list.
std::vector<const mp_backend*> built_in_tables() {
  return {
#define MP_BUILT(name) &mp_backend_##name,
#define MP_LEFT_OUT(name, why)
#include "backend_list.inc"
#undef MP_BUILT
#undef MP_LEFT_OUT
  };
}

LeftOut left_out_backends() {
  return {
#define MP_BUILT(name)
#define MP_LEFT_OUT(name, why) {#name, why},
#include "backend_list.inc"
#undef MP_BUILT
#undef MP_LEFT_OUT
  };
}

}  // namespace mp
