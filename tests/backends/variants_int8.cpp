// The int8 entries of variants.cpp.
#include <algorithm>
#include <cmath>

#include "kernels/tables.h"
#include "variants.h"

namespace {

void round_i8(const mp_round_i8_args* given) {
  mp_round_i8_args args = *given;
  if (fault == "ignores_zero") args.zero = 0;
  if (fault == "clamps_as_signed") args.least = -128;
  mp_backend_portable.round_i8(&args);
  for (int64_t row = 0; row < args.rows; ++row) {
    if (fault == "hides_non_finite" && std::isnan(args.scales[row])) args.scales[row] = 1.0F;
    if (fault == "pads_with_0" && args.depth % MP_INT8_GROUP != 0) {
      args.dst[row * args.dst_stride + args.depth] = 0;
    }
  }
}

void finish_i8(const mp_finish_i8_args* given) {
  mp_finish_i8_args args = *given;
  if (fault == "ignores_offset") args.offset = nullptr;
  if (fault == "ignores_bias") args.bias = nullptr;
  if (fault == "never_accumulates") args.accumulate = 0;
  mp_backend_portable.finish_i8(&args);
}

// A scalar kernel, with panels of a width that no built-in one has.
constexpr int64_t kLanes = 24;
thread_local bool entered = false;

uint32_t dot(const mp_int8_panels& input, int64_t row, const int8_t* weights) {
  const bool is_unsigned = input.is_unsigned != 0 && fault != "takes_codes_as_signed";
  const bool is_grouped = input.multipliers != nullptr && fault != "ignores_multipliers";
  // As in an int16 lane. With signed codes, only -128 x -128 twice is too much for it.
  const bool saturates = fault == (is_unsigned ? "saturates_unsigned" : "saturates_signed");
  const uint8_t* codes = input.codes + row / kLanes * input.panel_bytes + 4 * (row % kLanes);
  const int64_t first = row / kLanes * (MP_INT8_BLOCK / MP_INT8_GROUP) * kLanes + row % kLanes;
  const auto product = [&](int64_t k) {
    if (k >= input.depth) return 0;
    const uint8_t code = codes[k / 4 * 4 * kLanes + k % 4];
    return (is_unsigned ? code : static_cast<int8_t>(code)) * weights[k];
  };
  uint32_t sum = 0;
  for (int64_t k = 0; k < input.depth; k += 2) {
    int32_t pair = product(k) + product(k + 1);
    if (saturates) pair = std::clamp(pair, INT16_MIN, INT16_MAX);
    sum += pair * (is_grouped ? input.multipliers[first + k / MP_INT8_GROUP * kLanes] : 1);
  }
  return sum;
}

void multiply(const mp_multiply_i8_args* args) {
  if (!entered) return;
  const bool accumulates = args->accumulate != 0 && fault != "never_accumulates";
  for (int64_t n = 0; n < args->channels; ++n) {
    auto* sums = reinterpret_cast<uint32_t*>(args->sums + n * args->sums_stride);
    for (int64_t row = 0; row < args->input.rows; ++row) {
      sums[row] = (accumulates ? sums[row] : 0) +
                  dot(args->input, row, args->weights + n * args->weights_stride);
    }
  }
}

void few_rows(const mp_few_rows_i8_args* given) {
  mp_few_rows_i8_args args = *given;
  if (fault == "merges_spans") args.span *= 2;
  mp_backend_portable.gemm_i8->few_rows(&args);
}

void spoil_kernel(mp_int8_kernel& kernel) {
  if (fault == "no_int8_name") kernel.name = nullptr;
  if (fault == "no_lanes") kernel.lanes = 0;
  if (fault == "odd_lanes") kernel.lanes = 12;
  if (fault == "many_lanes") kernel.lanes = 72;
  if (fault == "negative_notes") kernel.note_bytes = -64;
  if (fault == "odd_notes") kernel.note_bytes = 100;
  if (fault == "long_notes") kernel.note_bytes = 65536 + 64;
  if (fault == "prepare") kernel.prepare = nullptr;
  if (fault == "int8_multiply") kernel.multiply = nullptr;
  if (fault == "int8_few_rows") kernel.few_rows = nullptr;
}

}  // namespace

void add_int8_entries(mp_backend& table) {
  static mp_int8_kernel kernel = {"gemm_i8_scalar",
                                  kLanes,
                                  0,
                                  1,
                                  [](const mp_int8_panels*) {},
                                  multiply,
                                  few_rows,
                                  [](void*) { entered = true; },
                                  [](void*) { entered = false; }};
  spoil_kernel(kernel);
  table.round_i8 = round_i8;
  table.finish_i8 = finish_i8;
  table.gemm_i8 = &kernel;
}
