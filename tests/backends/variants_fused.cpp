// The entries of variants.cpp that serve compiled models and training.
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

void normalize_gradient(const mp_normalize_gradient_args* given) {
  mp_normalize_gradient_args args = *given;
  if (fault == "always_centres") args.centres = 1;
  if (fault == "skips_a_row") args.rows = 1;
  mp_backend_portable.normalize_gradient(&args);
}

void batch_norm(const mp_batch_norm_args* given) {
  mp_batch_norm_args args = *given;
  if (fault == "ignores_gate") args.gate = nullptr;
  if (fault == "ignores_relu") args.has_relu = 0;
  if (fault == "sums_one_row" && args.totals != nullptr) args.rows = 1;
  mp_backend_portable.batch_norm(&args);
}

void dropout(const mp_dropout_args* given) {
  mp_dropout_args args = *given;
  if (fault == "ignores_first") args.first = 0;
  if (fault == "ignores_gain") args.gain = 1;
  mp_backend_portable.dropout(&args);
}

void rotate(const mp_rotate_args* given) {
  mp_rotate_args args = *given;
  if (fault == "drops_the_last") args.src.depth -= args.src.depth % 64 > 1 ? 1 : 0;
  mp_backend_portable.rotate(&args);
  if (fault == "hides_non_finite" && args.src.rows > 1) args.scales[1] = 1;
}

void moments(const mp_moments_args* given) {
  mp_moments_args args = *given;
  if (fault == "ignores_noise") args.noise = 0;
  if (fault == "always_signed") args.is_signed = 1;
  mp_backend_portable.moments(&args);
}

}  // namespace

void add_fused_entries(mp_backend& table) {
  table.pointwise = pointwise;
  table.normalize = normalize;
  table.softmax = softmax;
  table.normalize_gradient = normalize_gradient;
  table.batch_norm = batch_norm;
  table.dropout = dropout;
  table.rotate = rotate;
  table.moments = moments;
}
