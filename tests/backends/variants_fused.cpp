// The entries of variants.cpp that serve compiled models.
#include "kernels/tables.h"
#include "variants.h"

namespace {

void pointwise(const mp_pointwise_args* given) {
  mp_pointwise_args args = *given;
  if (fault == "confuses_gelus" && args.function == MP_GELU) args.function = MP_GELU_TANH;
  if (fault == "never_steps") args.b_step = 0;
  mp_backend_portable.pointwise(&args);
}

void normalize(const mp_normalize_args* given) {
  mp_normalize_args args = *given;
  if (fault == "always_centres") args.centres = 1;
  if (fault == "ignores_epsilon") args.epsilon = 0;
  mp_backend_portable.normalize(&args);
}

void softmax(const mp_softmax_args* given) {
  mp_softmax_args args = *given;
  if (fault == "ignores_cap") args.cap = 0;
  if (fault == "keeps_sums") args.sums_cols = 1;
  for (int64_t row = 0; row < args.rows; ++row) {
    if (fault == "ignores_mask") args.queries[row].mask = nullptr;
    if (fault == "forgets_total") args.queries[row].total = 0;
  }
  mp_backend_portable.softmax(&args);
}

}  // namespace

void add_fused_entries(mp_backend& table) {
  table.pointwise = pointwise;
  table.normalize = normalize;
  table.softmax = softmax;
}
