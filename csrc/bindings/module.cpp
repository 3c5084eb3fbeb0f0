#include "bindings/call.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "The kernels of mixprec. Private: use torch.ops.mp.";
  mp::bind_torch();
  mp::bind_runtime(module);
  mp::bind_casts(module);
  mp::bind_linear(module);
  mp::bind_matmul(module);
  mp::bind_conv(module);
  mp::bind_attention(module);
  mp::bind_fused(module);
  mp::bind_weight(module);
  mp::bind_frozen(module);
  mp::bind_experts(module);
  mp::bind_optim(module);
  mp::bind_instructions(module);
  mp::bind_program(module);
  mp::bind_watch(module);
}
