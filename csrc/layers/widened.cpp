#include "layers/widened.h"

#include <algorithm>
#include <memory>

#include "conv/conv.h"
#include "conv/depthwise.h"
#include "formats/formats.h"
#include "gemm/route.h"
#include "layers/linear.h"
#include "runtime/arithmetic.h"
#include "runtime/threads.h"
#include "scaling/scaling.h"

namespace mp {
namespace {

// Within these limits, every 8-bit code times the result is a normal bf16 value.
float power_of_two_in(float scale) {
  const int32_t exponent = __builtin_bit_cast(int32_t, scale) & 0x7F800000;
  return __builtin_bit_cast(float, std::clamp(exponent, (127 - 110) << 23, (127 + 112) << 23));
}

// The input as a product reads it.
class Samples {
 public:
  Samples(const Context& context, const FrozenInput& input, mp_dtype format)
      : values{input.values.data, input.values.type, input.values.type} {
    if (!input.rounds || input.values.count == 0) return;
    // Not scratch memory, which would stay as large as the largest batch.
    rounded_.reset(
        new uint16_t[input.values.count]);    // NOLINT(modernize-make-unique): it would zero
    factors.reset(new float[input.samples]);  // NOLINT(modernize-make-unique)
    values = {rounded_.get(), MP_BF16, MP_BF16};
    const int64_t parts = std::clamp<int64_t>(input.values.count / 16384, 1, context.threads);
    const int64_t across = input.samples < parts ? 1 : parts;
    const Context inner{context.backend, across == 1 ? context.threads : 1};
    parallel_for(across, context.threads, [&](int64_t part) {
      const int64_t end = input.samples * (part + 1) / across;
      for (int64_t sample = input.samples * part / across; sample < end; ++sample) {
        round_sample(inner, input, format, sample);
      }
    });
  }

  Values values;
  std::unique_ptr<float[]> factors;

 private:
  void round_sample(const Context& context, const FrozenInput& input, mp_dtype format,
                    int64_t sample) {
    constexpr int64_t kPiece = 16384;
    const int64_t length = input.values.count / input.samples;
    const mp_dtype type = input.values.type;
    const Array from{advance(input.values.data, sample * length * size_of(type)), type, length};
    const float scale =
        input.scale ? *input.scale : scale_for(finite_amax(context, from), format, {});
    const float power = power_of_two_in(scale);
    factors[sample] = scale / power;
    parallel_for(ceil_div(length, kPiece), context.threads, [&](int64_t piece) {
      mp_convert_args args = Values{from.data, type, format, scale}.conversion(MP_BF16);
      args.src = advance(from.data, piece * kPiece * size_of(type));
      args.dst = rounded_.get() + sample * length + piece * kPiece;
      args.rows = 1;
      args.cols = min(kPiece, length - piece * kPiece);
      context.backend.convert(&args);
      const mp_rescale_args scaling{args.dst, args.dst, 1,       args.cols, 0,
                                    0,        MP_BF16,  MP_BF16, &power,    nullptr};
      context.backend.rescale(&scaling);
    });
  }

  std::unique_ptr<uint16_t[]> rounded_;
};

Values real_values(const FrozenWeight& weight) {
  return {weight.codes, weight.type, MP_F32, 1.0F, weight.scales};
}

// The weight in bf16 if the routes that need this could serve, and otherwise as its real values.
Values weight_beside(const Samples& samples, bool many_rows, const FrozenWeight& weight,
                     Output& out, Scratch& scratch) {
  out.factors.samples = samples.factors.get();
  if (!many_rows || samples.values.format != MP_BF16 || weight.scales.stride != 1) {
    return real_values(weight);
  }
  auto* powers = scratch.take<float>(weight.rows);
  auto* factors = scratch.take<float>(weight.rows);
  const float* scales = repeated(weight.scales.data, weight.scales.rows, 0, weight.rows, factors);
  for (int64_t row = 0; row < weight.rows; ++row) {
    powers[row] = power_of_two_in(scales[row]);
    factors[row] = scales[row] / powers[row];
  }
  out.factors.channels = factors;
  return {weight.codes, weight.type, MP_BF16, 1.0F, {powers, 1, weight.scales.cols, 1}};
}

}  // namespace

void widened_linear(const Context& context, const FrozenInput& input, const FrozenWeight& weight,
                    Output out) {
  Scratch scratch;
  const Samples samples(context, input, weight.type);
  const Values values =
      weight_beside(samples, input.samples > kMaxGemvRowsOfCodes, weight, out, scratch);
  linear_forward(context, {input.samples, weight.cols, weight.rows, false}, samples.values, values,
                 out);
}

void widened_linear_gradient(const Context& context, const Array& gradient, int64_t rows,
                             const FrozenWeight& weight, const Output& out) {
  Values values = real_values(weight);
  if (weight.cols == 1) {  // a single column is read as one line
    values.blocks = {weight.scales.data, 1, weight.scales.rows,
                     ceil_div(weight.rows, weight.scales.rows)};
  }
  linear_input_gradient(context, {rows, weight.cols, weight.rows, false},
                        {gradient.data, gradient.type, gradient.type}, values, out);
}

void widened_convolution(const Context& context, const ConvShape& shape, bool transposed,
                         const FrozenInput& input, const FrozenWeight& weight, Output out) {
  Scratch scratch;
  const Samples samples(context, input, weight.type);
  // A transposed convolution's scales lie along the sum, so no part of them can wait for its end.
  const Values values =
      weight_beside(samples, !transposed && !is_depthwise(shape), weight, out, scratch);
  (transposed ? conv_input_gradient : conv_forward)(context, shape, samples.values, values, out);
}

}  // namespace mp
