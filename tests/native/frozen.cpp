#include "frozen.h"

#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {
namespace {

Numbers integer_input(Case& test, const Coding& coding, int64_t count) {
  if (coding.rule != MP_GIVEN_SCALE) return test.numbers(test.float_type(), count, -63, 63);
  const int least = coding.least - coding.zero;
  return test.numbers(test.float_type(), count, least, least + 255);
}

}  // namespace

WidenedOperands::WidenedOperands(Case& test, int64_t count, int64_t length, int64_t rows,
                                 int64_t cols, bool has_blocks)
    : samples(test.numbers(test.float_type(), count * length)),
      codes(test.numbers(test.pick({MP_E4M3, MP_E5M2, MP_I8}), rows * cols)),
      scales(test.scales(0, {})),
      input{samples.buffer.array, count, is_fp8(codes.values.type) && test.one_in(2), {}},
      weight{codes.values.data, codes.values.type, rows, cols, {nullptr, 1, cols, 1}} {
  if (input.rounds && test.one_in(2)) input.scale = 0.5F;
  // Both fp8 formats end at 7 times a power of two.
  for (int64_t sample = 0; sample < count; ++sample) samples.set(sample * length, 7);

  BlockScales& blocks = weight.scales;
  if (has_blocks) {
    blocks.rows = test.size(rows);
    blocks.cols = test.one_in(2) ? test.size(cols) : min(cols, 32 * test.between(1, 4));
    blocks.stride = ceil_div(cols, blocks.cols);
  }
  scales = test.scales(ceil_div(rows, blocks.rows) * blocks.stride, {0.5F, 0.75F, 1.0F, 1.5F});
  blocks.data = scales.buffer.as<float>();
  for (int64_t i = 0; i < rows * cols; ++i) {
    codes.real[i] *= scales.real[i / cols / blocks.rows * blocks.stride + i % cols / blocks.cols];
  }
}

IntegerOperands::IntegerOperands(Case& test, mp_int8_rule rule, int64_t samples, int64_t length,
                                 int64_t channels, int64_t depth, int peak)
    : zero_point(rule == MP_GIVEN_SCALE && test.one_in(2) ? static_cast<int>(test.size(256)) - 1
                                                          : Coding::kSigned),
      coding(*test.context.backend.gemm_i8, rule, 1.0F, zero_point),
      input(integer_input(test, coding, samples * length)),
      codes(test.numbers(MP_I8, channels * depth, -128, 127)),
      scales(test.scales(channels, {0x1p-12F, 0x1p-11F})),
      depth(depth) {
  for (int64_t i = 0; i < channels * depth; ++i) codes.real[i] *= scales.real[i / depth];
  if (rule == MP_GIVEN_SCALE) return;
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (int64_t k = 0; k < length; k += coding.is_grouped() ? MP_INT8_GROUP : length) {
      input.set(sample * length + k, static_cast<float>(peak));
      if (k + 1 < length) input.set(sample * length + k + 1, 0);
    }
  }
}

Int8Layer IntegerOperands::layer(int64_t groups, const Result& result) const {
  return {codes.buffer.as<int8_t>(),
          scales.buffer.as<float>(),
          result.bias_data(),
          groups,
          scales.buffer.array.count / groups,
          depth};
}

}  // namespace mp
