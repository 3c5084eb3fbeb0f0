#include "frozen.h"

#include <cstring>

#include "base/arithmetic.h"
#include "base/formats.h"

namespace mp {
namespace {

Numbers integer_input(Case& test, const Coding& coding, int64_t count) {
  if (coding.rule != Coding::Rule::kGiven) return test.numbers(test.float_type(), count, -63, 63);
  const int least = -128 - coding.zero;
  return test.numbers(test.float_type(), count, least, least + 255);
}

}  // namespace

WidenedOperands::WidenedOperands(Case& test, int64_t count, int64_t length, int64_t rows,
                                 int64_t cols, bool has_blocks)
    : samples(test.numbers(test.float_type(), count * length)),
      codes(test.numbers(test.pick({MP_E4M3, MP_E5M2, MP_I8}), rows * cols)),
      scales(test.scales(0, {})),
      input{samples.buffer.array, count, {}},
      weight{codes.values.data, codes.values.type, rows, cols, {nullptr, 1, cols, 1}} {
  if (is_fp8(codes.values.type) && test.one_in(2)) input.coding = {any_rule(test), 0.5F};
  // Both fp8 formats end at 7 times a power of two.
  for (int64_t sample = 0; sample < count; ++sample) samples.set(sample * length, 7);

  BlockScales& blocks = weight.scales;
  if (has_blocks) {
    blocks.rows = test.size(rows);
    blocks.cols = test.one_in(2) ? test.size(cols) : min(cols, 32 * test.between(1, 4));
    blocks.stride = ceil_div(cols, blocks.cols);
  }
  const int64_t count_of_scales = ceil_div(rows, blocks.rows) * blocks.stride;
  scales = test.one_in(4) ? test.scales(count_of_scales, {0.5F, 1.0F})
                          : test.scales(count_of_scales, {0.5F, 0.75F, 1.0F, 1.5F});
  blocks.data = scales.buffer.as<float>();
  for (int64_t i = 0; i < rows * cols; ++i) {
    codes.real[i] *= scales.real[i / cols / blocks.rows * blocks.stride + i % cols / blocks.cols];
  }
}

IntegerOperands::IntegerOperands(Case& test, Coding::Rule rule, int64_t samples, int64_t length,
                                 int64_t groups, int64_t channels, int64_t depth, int peak)
    : coding{rule, 1.0F,
             rule == Coding::Rule::kGiven && test.one_in(2) ? static_cast<int>(test.size(256)) - 129
                                                            : 0},
      input(integer_input(test, coding, samples * length)),
      codes(test.numbers(MP_I8, channels * depth, -128, 127)),
      scales(test.scales(channels, {0x1p-12F, 0x1p-11F})),
      weight{codes.values.data, MP_I8, channels, depth, {scales.buffer.as<float>(), 1, depth, 1}} {
  for (int64_t i = 0; i < channels * depth; ++i) codes.real[i] *= scales.real[i / depth];
  if (test.one_in(2)) {
    panels = std::make_unique<char[]>(packed_bytes(groups, channels, depth));
    pack_weight(test.context, weight, groups, panels.get());
    weight.codes = panels.get();
    weight.packed_groups = groups;
    const Buffer plain = test.buffer(MP_I8, channels * depth);
    unpack_weight(test.context, weight, plain.array.data);
    require(std::memcmp(plain.array.data, codes.values.data, channels * depth) == 0,
            "unpacking changed a weight");
  }
  if (rule == Coding::Rule::kGiven) return;
  for (int64_t sample = 0; sample < samples; ++sample) {
    for (int64_t k = 0; k < length; k += rule == Coding::Rule::kDynamic ? MP_INT8_GROUP : length) {
      input.set(sample * length + k, static_cast<float>(peak));
      if (k + 1 < length) input.set(sample * length + k + 1, 0);
    }
  }
}

}  // namespace mp
