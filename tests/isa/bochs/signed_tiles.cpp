// Bochs 3.0 reads every byte of an int8 tile as unsigned, so `amx` rightly fails its self-check
// there. The linker puts this table in its place. It runs the shipped kernel, and then takes out
// exactly what that fault adds, so any other mistake in the sums still shows.
#include <cstring>
#include <vector>

#include "kernels/tables.h"

extern const mp_backend shipped_amx asm("__real_mp_backend_amx");
extern const mp_backend corrected_amx asm("__wrap_mp_backend_amx");

namespace {

// As kernels/common/code_panels.h lays a panel out, and kernels/amx/int8.h uses it.
constexpr int64_t kWideFlag = 512;
constexpr int64_t kMostRowsWithoutTiles = 4;

// Modulo 2^32. Each negative byte is read as 256 more.
uint32_t excess(const mp_multiply_codes_args& args, int64_t row, int64_t col) {
  if (args.sink.rows <= kMostRowsWithoutTiles) return 0;
  const int64_t rows = shipped_amx.gemm_codes->mr;
  const auto* const panel = static_cast<const int8_t*>(args.a);
  const int8_t* const first = panel + MP_CODE_PANEL_BYTES(rows, 0) + 64 * row;
  const int8_t* const second = first + rows * ((args.depth + 63) / 64 * 64);
  const uint8_t* const weights =
      args.b + col / MP_PANEL_COLS * args.b_panel_bytes + col % MP_PANEL_COLS * 4;
  uint32_t sum = 0;
  for (int64_t k = 0; k < args.depth; ++k) {
    const int64_t at = k / 64 * 64 * rows + k % 64;
    const uint32_t more =
        (first[at] < 0 ? 256 : 0) + (panel[kWideFlag] != 0 && second[at] < 0 ? 65536 : 0);
    sum += more * weights[k / 4 * 64 + k % 4];
  }
  return sum;
}

void multiply(const mp_multiply_codes_args* args) {
  mp_sink_args sink = args->sink;
  const bool is_integer = sink.dst_type == MP_I32;
  std::vector<float> sums(sink.rows * sink.cols);
  mp_multiply_codes_args raw = *args;
  if (!is_integer) {
    raw.sink.dst = sums.data();
    raw.sink.dst_stride = sink.cols;
    raw.sink.dst_type = MP_I32;
    raw.sink.addend = nullptr;
  }
  shipped_amx.gemm_codes->multiply(&raw);
  for (int64_t row = 0; row < sink.rows; ++row) {
    for (int64_t col = 0; col < sink.cols; ++col) {
      char* const place = static_cast<char*>(raw.sink.dst) + 4 * (row * raw.sink.dst_stride + col);
      uint32_t sum = 0;
      std::memcpy(&sum, place, sizeof(sum));
      sum -= excess(*args, row, col);
      std::memcpy(place, &sum, sizeof(sum));
      if (!is_integer) sums[row * sink.cols + col] = static_cast<float>(static_cast<int32_t>(sum));
    }
  }
  sink.sums = sums.data();
  sink.sums_stride = sink.cols;
  if (!is_integer) mp_backend_portable.sink(&sink);
}

}  // namespace

const mp_backend corrected_amx = []() noexcept {
  static mp_codes_kernel kernel = *shipped_amx.gemm_codes;
  kernel.multiply = multiply;
  mp_backend table = shipped_amx;
  table.gemm_codes = &kernel;
  return table;
}();
