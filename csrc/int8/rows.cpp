#include "int8/rows.h"

#include <cstring>

#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {

RoundedRows::RoundedRows(Scratch& scratch, int64_t rows, int64_t depth)
    : stride(round_up(depth, 64)),
      groups(ceil_div(depth, MP_INT8_BLOCK) * kBlockGroups),
      codes(scratch.take_zeroed<uint8_t>(rows * stride)),
      multipliers(scratch.take<int32_t>(rows * groups)) {}

void RowSource::round(int64_t first, int64_t rows, const RoundedRows& to, float* scales,
                      int64_t scales_stride) const {
  const char* from = advance(input_.data, first * input_.stride * size_of(input_.type));
  if (input_.type == MP_I8) {
    for (int64_t row = 0; row < rows; ++row) {
      std::memcpy(to.codes + row * to.stride, from + row * input_.stride, input_.depth);
    }
    return;
  }
  mp_round_i8_args args = coding_.arguments(from, input_.type);
  args.dst = to.codes;
  args.rows = rows;
  args.depth = input_.depth;
  args.src_stride = input_.stride;
  args.dst_stride = to.stride;
  args.scales = scales;
  args.scales_stride = scales_stride;
  args.multipliers = to.multipliers;
  args.multipliers_stride = to.groups;
  backend_.round_i8(&args);
}

void RowSource::pack(int64_t /*group*/, int64_t first, int64_t rows, const PackedRows& to) const {
  const int64_t depth = input_.depth;
  Scratch scratch;
  const RoundedRows rounded(scratch, to.lanes, depth);
  for (int64_t panel = 0; panel * to.lanes < rows; ++panel) {
    const int64_t row = panel * to.lanes;
    const int64_t count = min(to.lanes, rows - row);
    round(first + row, count, rounded, to.scales + row, to.scales_stride);
    // Stray codes could send the whole panel down a kernel's slower path.
    std::memset(rounded.codes + count * rounded.stride, 0, (to.lanes - count) * rounded.stride);
    transpose_words(rounded.codes, to.lanes, round_up(depth, MP_INT8_GROUP) / 4, rounded.stride / 4,
                    to.codes + panel * to.panel_bytes, to.lanes);
    for (int64_t block = 0; coding_.is_grouped() && block * MP_INT8_BLOCK < depth; ++block) {
      transpose_words(
          rounded.multipliers + block * kBlockGroups, count, kBlockGroups, rounded.groups,
          to.multipliers + (block * to.panels + panel) * kBlockGroups * to.lanes, to.lanes);
    }
  }
}

void RowSource::transpose_words(const void* from, int64_t rows, int64_t words, int64_t stride,
                                void* to, int64_t lanes) const {
  const mp_transpose_args args{from, to, rows, words, stride, lanes, 4};
  backend_.transpose(&args);
}

}  // namespace mp
