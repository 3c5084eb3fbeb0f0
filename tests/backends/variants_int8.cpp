// The int8 entries of variants.cpp.
#include <algorithm>
#include <cmath>
#include <vector>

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

void round_i16(const mp_round_i16_args* args) {
  mp_backend_portable.round_i16(args);
  for (int64_t row = 0; row < args->rows; ++row) {
    int16_t* const codes = args->dst + row * args->dst_stride;
    if (fault == "hides_non_finite" && std::isnan(args->scales[row])) args->scales[row] = 1.0F;
    if (fault == "clamps_outliers") {
      for (int64_t k = 0; k < args->depth; ++k) codes[k] = std::clamp<int16_t>(codes[k], -128, 127);
    }
  }
}

void round_image(const mp_round_image_args* given) {
  mp_round_image_args args = *given;
  if (fault == "ignores_zero") args.zero = 0;
  if (fault == "overwrites") *args.counts = {};
  mp_backend_portable.round_image(&args);
  if (fault == "hides_non_finite") args.counts->faults = 0;
}

void pack_a(const mp_pack_codes_args* given) {
  mp_pack_codes_args args = *given;
  if (fault == "ignores_zero") args.zero = 0;
  const mp_block& src = args.src;
  std::vector<int16_t> held;
  if (src.type == MP_I16 && fault == "keeps_12_bits") {
    const auto* const codes = static_cast<const int16_t*>(src.data);
    held.assign(codes, codes + (src.rows - 1) * src.stride + src.depth);
    for (int16_t& code : held) code = std::clamp<int16_t>(code, -2048, 2047);
    args.src.data = held.data();
  }
  mp_backend_portable.gemm_codes->pack_a(&args);
}

void pack_b(const mp_pack_args* args) {
  mp_backend_portable.gemm_codes->pack_b(args);
  const int64_t k = args->src.depth;
  if (fault == "pads_with_0" && k % 64 != 0) static_cast<char*>(args->dst)[k / 4 * 64 + k % 4] = 0;
}

void multiply(const mp_multiply_codes_args* given) {
  mp_multiply_codes_args args = *given;
  if (fault == "ignores_addend") args.sink.addend = nullptr;
  mp_backend_portable.gemm_codes->multiply(&args);
}

}  // namespace

void add_int8_entries(mp_backend& table) {
  static mp_codes_kernel kernel = {"gemm_codes_borrowed",
                                   mp_backend_portable.gemm_codes->mr,
                                   MP_PANEL_COLS,
                                   pack_a,
                                   pack_b,
                                   multiply,
                                   nullptr,
                                   nullptr};
  if (fault == "codes_mr") kernel.mr = 65;
  if (fault == "codes_nr") kernel.nr = 24;
  if (fault == "codes_pack_b") kernel.pack_b = nullptr;
  table.round_i8 = round_i8;
  table.round_i16 = round_i16;
  table.round_image = round_image;
  table.gemm_codes = &kernel;
}
