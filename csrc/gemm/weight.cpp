#include "gemm/weight.h"

#include <algorithm>
#include <stdexcept>

#include "base/threads.h"
#include "gemm/int4.h"
#include "gemm/packed.h"
#include "gemm/unit_scope.h"

namespace mp {
namespace {

// Calls visit(the panel's number, its rows) for each panel, on several threads.
template <class Visit>
void for_each_panel(const Context& context, const Weight& weight, int64_t groups, Visit visit) {
  constexpr int64_t kMinBytes = 65536;  // to be worth waking a thread
  const int64_t rows = weight.rows / groups;
  const int64_t panels = ceil_div(rows, MP_PANEL_COLS);
  const int threads = weight.rows * weight.cols < kMinBytes ? 1 : context.threads;
  parallel_for(groups * panels, threads, [&](int64_t panel) {
    const int64_t row = panel % panels * MP_PANEL_COLS;
    visit(panel, Window{panel / panels, row, min(MP_PANEL_COLS, rows - row), 0, weight.cols});
  });
}

}  // namespace

int64_t Weight::set_scales(const float* data, int64_t block_rows, int64_t block_cols) {
  if (block_rows == 0) {
    scales = {data, 1, max(cols, 1), 1};
    return rows;
  }
  scales = {data, min(block_rows, max(rows, 1)), min(block_cols, max(cols, 1))};
  scales.stride = ceil_div(cols, scales.cols);
  return ceil_div(rows, scales.rows) * scales.stride;
}

void Weight::set_int4(int64_t bytes, const void* data, mp_dtype scale_type, int64_t count,
                      int64_t group_depth) {
  bool fits = type == MP_I8 && scale_type <= MP_F16 && group_depth > 0 && group_depth % 32 == 0 &&
              max(cols, group_depth) <= MP_INT8_DEPTH && cols > 0 && rows > 0 && rows <= bytes &&
              packed_groups > 0 && rows % packed_groups == 0;
  const int64_t panels = fits ? ceil_div(rows / packed_groups, MP_PANEL_COLS) : 0;
  const int64_t groups = fits ? ceil_div(cols, group_depth) : 0;
  fits = fits && bytes == packed_groups * panels * MP_INT4_PANEL_BYTES(groups, cols) &&
         count == packed_groups * panels * groups * MP_PANEL_COLS;
  if (!fits) throw std::invalid_argument("a 4-bit weight must have the panels of its shape");
  int4 = {static_cast<const uint8_t*>(codes), data, panels, cols, group_depth, scale_type};
}

Weight Weight::share(int64_t index, int64_t count) const {
  Weight part = *this;
  part.rows = rows / count;
  part.packed_groups = min(packed_groups, 1);
  if (is_int4()) {
    part.int4 = some_panels(int4, index * int4.panels, int4.panels);
    part.codes = part.int4.codes;
    return part;
  }
  part.codes = advance(
      codes, index * (packed_groups > 0 ? packed_bytes(1, part.rows, cols) : part.rows * cols));
  part.scales.data += index * part.rows / scales.rows * scales.stride;
  return part;
}

Values Weight::values(mp_dtype format) const {
  BlockScales blocks = scales;
  if (format == MP_BF16) {
    blocks.are_powers =
        std::all_of(scales.data, scales.data + ceil_div(rows, scales.rows) * scales.stride,
                    [](float scale) { return scale == power_of_two_in(scale); });
    if (!blocks.are_powers && scales.stride > 1 && scales.cols % 32 != 0) format = MP_F32;
  }
  return {codes, type, format, 1.0F, blocks};
}

int64_t packed_bytes(int64_t groups, int64_t rows, int64_t cols) {
  return groups * ceil_div(rows / groups, MP_PANEL_COLS) * weight_panel_bytes(cols);
}

void pack_weight(const Context& context, const Weight& weight, int64_t groups, void* to) {
  const IntegerSource source(weight, groups);
  const int64_t panel_bytes = weight_panel_bytes(weight.cols);
  for_each_panel(context, weight, groups, [&](int64_t panel, const Window& window) {
    const mp_pack_args args{source.read(context.backend, window, MP_I8, nullptr),
                            advance(to, panel * panel_bytes), panel_bytes, nullptr};
    const UnitScope unit(context.backend, nullptr);
    context.backend.gemm_codes->pack_b(&args);
  });
}

void unpack_weight(const Context& context, const Weight& weight, void* to) {
  const int64_t groups = weight.packed_groups;
  const int64_t cols = weight.cols;
  const IntegerSource source(weight, groups);
  for_each_panel(context, weight, groups, [&](int64_t /*panel*/, const Window& window) {
    Scratch scratch;
    const int64_t words = ceil_div(cols, 4);
    auto* const rows = scratch.take<uint8_t>(MP_PANEL_COLS * words * 4);
    const mp_transpose_args args{source.panels(window), rows,  words, MP_PANEL_COLS,
                                 MP_PANEL_COLS,         words, 4};
    context.backend.transpose(&args);
    auto* const plain =
        static_cast<uint8_t*>(to) + (window.batch * (weight.rows / groups) + window.row) * cols;
    for (int64_t row = 0; row < window.rows; ++row) {
      const uint8_t* const from = rows + row * words * 4;
      std::transform(from, from + cols, plain + row * cols,
                     [](uint8_t code) { return code ^ 0x80; });
    }
  });
}

void unpack_row(const char* panels, int64_t panel_bytes, int64_t row, int64_t cols, char* to) {
  const char* const from = panels + row / MP_PANEL_COLS * panel_bytes + row % MP_PANEL_COLS * 4;
  for (int64_t k = 0; k < cols; ++k) {
    to[k] = static_cast<char>(from[k / 4 * 4 * MP_PANEL_COLS + k % 4] ^ 0x80);
  }
}

IntegerSource::IntegerSource(const Weight& weight, int64_t groups)
    : Source({MP_I8, MP_I8}), weight_(weight), group_rows_(weight.rows / groups) {
  in_place = true;
  is_packed = weight.packed_groups > 0;
  factor_depth = weight.scales.data != nullptr ? weight.cols : 0;
}

mp_block IntegerSource::read(const mp_backend& /*backend*/, const Window& window, mp_dtype /*type*/,
                             void* /*staging*/) const {
  const int64_t row = window.batch * group_rows_ + window.row;
  return {advance(weight_.codes, row * weight_.cols + window.k),
          window.rows,
          window.depth,
          weight_.cols,
          MP_I8,
          0};
}

Bytes IntegerSource::memory(const Window& window) const {
  if (is_packed)
    return {panels(window), 1,
            ceil_div(window.rows, MP_PANEL_COLS) * weight_panel_bytes(window.depth), 0};
  const int64_t row = window.batch * group_rows_ + window.row;
  return {advance(weight_.codes, row * weight_.cols), 1, window.rows * window.depth, 0};
}

const char* IntegerSource::panels(const Window& window) const {
  const int64_t panel =
      window.batch * ceil_div(group_rows_, MP_PANEL_COLS) + window.row / MP_PANEL_COLS;
  return advance(weight_.codes,
                 panel * weight_panel_bytes(weight_.cols) + window.k * MP_PANEL_COLS);
}

const float* IntegerSource::factors(const Window& window, float* /*room*/) const {
  return weight_.scales.data + window.batch * group_rows_ + window.row;
}

}  // namespace mp
