// The product of 8-bit codes and int8 weights. Its sums are exact integers, and its few float
// steps have a fixed order, so the bits depend on neither backend, threads nor batch.
#pragma once

#include "runtime/context.h"

namespace mp {

constexpr int64_t kBlockGroups = MP_INT8_BLOCK / MP_INT8_GROUP;
// How many products one int32 sum may take where there are no multipliers: 255 x 128 x 2^16 fits.
constexpr int64_t kLongestSum = int64_t{1} << 16;

// How an input becomes codes. The fields are those of mp_round_i8_args.
struct Coding {
  static constexpr int32_t kSigned = -1;

  // With a `zero_point`, codes count from 0 to 255. They are moved down by 128 where that suits
  // the kernel, which changes no result.
  Coding(const mp_int8_kernel& kernel, mp_int8_rule rule, float scale, int32_t zero_point);

  [[nodiscard]] bool is_grouped() const { return rule == MP_GROUP_SCALES; }
  [[nodiscard]] bool is_unsigned() const { return least == 0; }
  // How much of K shares one scale and one int32 sum.
  [[nodiscard]] int64_t span() const { return is_grouped() ? MP_INT8_BLOCK : kLongestSum; }
  [[nodiscard]] mp_round_i8_args arguments(const void* values, mp_dtype type) const;

  mp_int8_rule rule;
  float scale;
  int32_t zero = 0, least = -128;
};

// Where a source puts a run of rows, over the whole of K.
struct PackedRows {
  uint8_t* codes;        // panels, as in mp_int8_panels
  int32_t* multipliers;  // [block][panel][group][lane], if grouped
  float* scales;         // [block][row] if grouped, and otherwise [row]
  int64_t lanes, panels, panel_bytes, scales_stride;
};

class CodeSource {
 public:
  virtual void pack(int64_t group, int64_t first, int64_t rows, const PackedRows& to) const = 0;

 protected:
  ~CodeSource() = default;
};

// Each of `groups` multiplies its own rows x depth codes by its own channels x depth weights.
struct Int8Layer {
  const int8_t* weights;
  const float* scales;  // NULL: the output takes the int32 sums themselves
  const float* bias;
  int64_t groups, channels, depth;
};

struct Int8Output {
  void* data;
  mp_dtype type;
  int64_t plane;  // rows in each image of a channels-first output, or 0 if channels come last
};

void multiply_codes(const Context& context, const CodeSource& source, const Coding& coding,
                    int64_t rows, const Int8Layer& layer, const Int8Output& output);

// Notes the product for `report`.
void trace_int8(const Context& context, const Coding& coding, bool is_gemv);

}  // namespace mp
