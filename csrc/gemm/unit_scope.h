// Brackets a thread's calls of a kernel's packers and its multiply, as the table promises.
#pragma once

#include "gemm/legacy.h"

namespace mp {

class UnitScope {
 public:
  // Of a route's kernel or, if that is null, of the integer one.
  UnitScope(const Backend& backend, const mp_gemm_kernel* kernel)
      : leave_(kernel != nullptr ? kernel->leave : codes_kernel(backend).leave) {
    const auto enter = kernel != nullptr ? kernel->enter : codes_kernel(backend).enter;
    if (enter != nullptr) enter(state_);
  }
  ~UnitScope() {
    if (leave_ != nullptr) leave_(state_);
  }
  UnitScope(const UnitScope&) = delete;
  UnitScope& operator=(const UnitScope&) = delete;

 private:
  alignas(64) char state_[MP_UNIT_STATE_BYTES];
  void (*const leave_)(void*);
};

}  // namespace mp
