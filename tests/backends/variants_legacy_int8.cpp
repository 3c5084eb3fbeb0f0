// The int8 entries of variants.cpp that no built-in backend has.
#include <algorithm>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "kernels/tables.h"
#include "variants.h"

namespace {

void finish_i8(const mp_finish_i8_args* given) {
  mp_finish_i8_args args = *given;
  if (fault == "ignores_offset") args.offset = nullptr;
  if (fault == "ignores_bias") args.bias = nullptr;
  if (fault == "never_accumulates") args.accumulate = 0;
  for (int64_t n = 0; n < args.channels; ++n) {
    for (int64_t row = 0; row < args.rows; ++row) {
      const int64_t at = n * args.sums_stride + row;
      const int32_t sum = args.sums[at] + (args.offset != nullptr ? args.offset[n] : 0);
      float value = static_cast<float>(sum) * args.weight_scale[n] * args.input_scale[row];
      if (args.accumulate != 0) value += args.partial[at];
      if (args.dst == nullptr) {
        args.partial[at] = value;
        continue;
      }
      if (args.bias != nullptr) value += args.bias[n];
      const int64_t place =
          args.transposed != 0 ? row * args.dst_stride + n : n * args.dst_stride + row;
      const mp_convert_args rounding{&value,
                                     mp::advance(args.dst, place * mp::size_of(args.dst_type)),
                                     1,
                                     1,
                                     0,
                                     0,
                                     MP_F32,
                                     args.dst_type,
                                     args.dst_type,
                                     1.0F,
                                     1.0F,
                                     nullptr};
      mp_backend_portable.convert(&rounding);
    }
  }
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
  for (int64_t first = 0, part = 0; first < args.depth; first += args.span) {
    for (int64_t row = 0; row < args.rows; ++row, ++part) {
      for (int64_t n = 0; n < args.channels; ++n) {
        uint32_t sum = 0;
        for (int64_t k = first; k < mp::min(args.depth, first + args.span); ++k) {
          sum += args.x[row * args.x_stride + k] * args.weights[n * args.weights_stride + k];
        }
        args.sums[part * args.sums_stride + n] = static_cast<int32_t>(sum);
      }
    }
  }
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

void add_legacy_int8_entries(mp_backend& table) {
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
  table.finish_i8 = finish_i8;
  table.gemm_i8 = &kernel;
}
