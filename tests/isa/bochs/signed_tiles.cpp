// Bochs 3.0 reads every byte of an int8 tile as unsigned, so `amx` rightly fails its self-check
// there. The linker puts this table in its place. It runs the shipped kernel, and then takes out
// exactly what that fault adds, so any other mistake still shows.
#include "mixprec/kernels.h"

extern const mp_backend shipped_amx asm("__real_mp_backend_amx");
extern const mp_backend corrected_amx asm("__wrap_mp_backend_amx");

namespace {

// Modulo 2^32. A code with a multiplier is two bytes.
uint32_t excess(const mp_int8_panels& input, int64_t row, const int8_t* weights) {
  const int64_t lanes = shipped_amx.gemm_i8->lanes;
  const uint8_t* codes = input.codes + row / lanes * input.panel_bytes + 4 * (row % lanes);
  const int64_t first = row / lanes * (MP_INT8_BLOCK / MP_INT8_GROUP) * lanes + row % lanes;
  uint32_t sum = 0;
  for (int64_t k = 0; k < input.depth; ++k) {
    int32_t misread = codes[k / 4 * 4 * lanes + k % 4];
    int32_t value = input.is_unsigned != 0 ? misread : static_cast<int8_t>(misread);
    if (input.multipliers != nullptr) {
      value *= input.multipliers[first + k / MP_INT8_GROUP * lanes];
      misread = value & 0xFFFF;
    }
    sum += misread * static_cast<uint8_t>(weights[k]) - value * weights[k];
  }
  return sum;
}

void multiply(const mp_multiply_i8_args* args) {
  shipped_amx.gemm_i8->multiply(args);
  for (int64_t n = 0; n < args->channels; ++n) {
    auto* sums = reinterpret_cast<uint32_t*>(args->sums + n * args->sums_stride);
    for (int64_t row = 0; row < args->input.rows; ++row) {
      sums[row] -= excess(args->input, row, args->weights + n * args->weights_stride);
    }
  }
}

}  // namespace

const mp_backend corrected_amx = []() noexcept {
  static mp_int8_kernel kernel = *shipped_amx.gemm_i8;
  kernel.multiply = multiply;
  mp_backend table = shipped_amx;
  table.gemm_i8 = &kernel;
  return table;
}();
