#include "ops/frozen.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"
#include "gemm/int4.h"
#include "ops/conv/conv.h"
#include "ops/conv/depthwise.h"
#include "ops/conv/int8.h"
#include "ops/int8_linear.h"

namespace mp {
namespace {

// The input as a float product reads it. Scales are split as in gemm/scales.h.
class Samples {
 public:
  Samples(const Context& context, const FrozenInput& input, mp_dtype format, Scratch& scratch)
      : values{input.values.data, input.values.type, input.values.type} {
    if (!input.coding || input.values.count == 0) return;
    rounded_ = scratch.take<uint16_t>(input.values.count);
    factors = scratch.take<float>(input.samples);
    values = {rounded_, MP_BF16, MP_BF16};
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
  float* factors = nullptr;

 private:
  void round_sample(const Context& context, const FrozenInput& input, mp_dtype format,
                    int64_t sample) {
    constexpr int64_t kPiece = 16384;
    const int64_t length = input.values.count / input.samples;
    const mp_dtype type = input.values.type;
    const Array from = input.values.part(sample * length, length);
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): the constructor has checked
    const Coding& coding = *input.coding;
    const float scale = coding.rule == Coding::Rule::kGiven
                            ? coding.scale
                            : scale_for(finite_amax(context, from), format, {});
    const float power = power_of_two_in(scale);
    factors[sample] = scale / power;
    parallel_for(ceil_div(length, kPiece), context.threads, [&](int64_t piece) {
      mp_convert_args args = Values{from.data, type, format, scale}.conversion(MP_BF16);
      args.src = advance(from.data, piece * kPiece * size_of(type));
      args.dst = rounded_ + sample * length + piece * kPiece;
      args.rows = 1;
      args.cols = min(kPiece, length - piece * kPiece);
      context.backend.convert(&args);
      const mp_rescale_args scaling{args.dst, args.dst, 1,       args.cols, 0,
                                    0,        MP_BF16,  MP_BF16, &power,    nullptr};
      context.backend.rescale(&scaling);
    });
  }

  uint16_t* rounded_ = nullptr;
};

void int4_linear(const Context& context, const FrozenInput& input, const Weight& weight,
                 const Sink& out) {
  const Values values{input.values.data, input.values.type, input.values.type};
  if (input.samples <= kInt4InPlaceRows) {
    return multiply_in_place(context, values, input.samples, input.coding.has_value(), weight.int4,
                             weight.rows, out);
  }
  const WidenedSource integers(weight.int4);
  const DecodedSource floats(weight.int4, true);
  multiply(context,
           {MatrixSource(values, weight.cols, 1),
            input.coding ? static_cast<const Source&>(integers) : floats, out, 1, input.samples,
            weight.rows, weight.cols, input.coding ? &*input.coding : nullptr});
}

}  // namespace

void frozen_linear(const Context& context, const FrozenInput& input, const Weight& weight,
                   Output out) {
  if (weight.is_int4()) return int4_linear(context, input, weight, MatrixSink(out, weight.rows));
  if (weight.type == MP_I8 && input.coding) {
    const MatrixSource rows({input.values.data, input.values.type, input.values.type}, weight.cols,
                            1);
    return multiply(context, {rows, IntegerSource(weight, 1), MatrixSink(out, weight.rows), 1,
                              input.samples, weight.rows, weight.cols, &*input.coding});
  }
  Scratch scratch;
  const Samples samples(context, input, weight.type, scratch);
  out.sample_factors = samples.factors;
  // Two rows always take GEMV, which has no use for a look at every scale.
  const bool may_be_fast = samples.values.format == MP_BF16 && input.samples > 2;
  Linear({input.samples, weight.cols, weight.rows, false})
      .multiply_output(context, samples.values, weight.values(may_be_fast ? MP_BF16 : MP_F32), out);
}

void frozen_linear_gradient(const Context& context, const Array& gradient, int64_t rows,
                            const Weight& weight, bool rotates, const Output& out) {
  const Values values{gradient.data, gradient.type, gradient.type};
  if (weight.is_int4()) {
    const Coding rotated{Coding::Rule::kRotated};
    return multiply(context, {MatrixSource(values, weight.rows, 1),
                              DecodedSource(weight.int4, false), MatrixSink(out, weight.cols), 1,
                              rows, weight.cols, weight.rows, rotates ? &rotated : nullptr});
  }
  if (weight.packed_groups > 0) {
    Scratch scratch;
    auto* const codes = scratch.take<int8_t>(weight.rows * weight.cols);
    unpack_weight(context, weight, codes);
    const Weight plain{codes, MP_I8, weight.rows, weight.cols, weight.scales};
    return frozen_linear_gradient(context, gradient, rows, plain, rotates, out);
  }
  // A single line has no transposed form.
  if (rotates && weight.cols > 1 && weight.scales.rows == 1 && weight.scales.stride == 1) {
    // The rows' scales go with the gradient. In the weight, a large row would swamp the others.
    const float one = 1.0F;
    Scratch scratch;
    auto* const scales = scratch.take<float>(weight.rows);
    for (int64_t row = 0; row < weight.rows; ++row) {
      const int8_t* const first = static_cast<const int8_t*>(weight.codes) + row * weight.cols;
      // A row of zeros may have any scale.
      const bool counts = std::any_of(first, first + weight.cols, [](int8_t x) { return x != 0; });
      scales[row] = counts ? weight.scales.data[row] : 0.0F;
    }
    const BlockScales by_column{scales, max(rows, 1), 1, weight.rows};
    const Values scaled{gradient.data, gradient.type, MP_F32, 1.0F, by_column};
    const Values codes{
        weight.codes, weight.type, MP_F32, 1.0F, {&one, weight.rows, weight.cols, 1}};
    return multiply_rotated(context, MatrixSource(scaled, weight.rows, 1),
                            MatrixSource(codes, 1, weight.cols), MatrixSink(out, weight.cols), rows,
                            weight.cols, weight.rows);
  }
  Linear({rows, weight.cols, weight.rows, false})
      .multiply_input_gradient(context, values, weight.values(MP_F32), out);
}

void frozen_convolution(const Context& context, const ConvShape& shape, bool transposed,
                        const FrozenInput& input, const Weight& weight, Output out) {
  if (weight.type == MP_I8 && input.coding) {
    return int8_convolution(context, shape, input.values, *input.coding, weight, out);
  }
  Scratch scratch;
  const Samples samples(context, input, weight.type, scratch);
  out.sample_factors = samples.factors;
  // A transposed convolution's scales lie along the sum, so no part of them can wait for its end.
  const bool may_be_fast = samples.values.format == MP_BF16 && !transposed && !is_depthwise(shape);
  Convolution(shape, transposed)
      .multiply_output(context, samples.values, weight.values(may_be_fast ? MP_BF16 : MP_F32), out);
}

void round_weights(const Context& context, const Array& weights, int64_t rows, int8_t* codes,
                   float* scales) {
  const int64_t depth = weights.count / rows;
  const int64_t piece = ceil_div(65536, depth);
  const Context one_thread{context.backend};
  parallel_for(ceil_div(rows, piece), context.threads, [&](int64_t task) {
    Scratch scratch;
    auto* const padded = scratch.take<uint8_t>(round_up(depth, MP_INT8_GROUP));
    for (int64_t row = task * piece; row < min(rows, (task + 1) * piece); ++row) {
      const Array values = weights.part(row * depth, depth);
      const float amax = finite_amax(one_thread, values);
      mp_round_i8_args args = Coding{Coding::Rule::kGiven}.arguments();
      args.src = values.data;
      args.src_type = weights.type;
      args.dst = padded;
      args.rows = 1;
      args.depth = depth;
      args.scale = amax == 0.0F ? 1.0F : std::max(amax / 127.0F, 0x1p-126F);
      args.scales = scales + row;
      context.backend.round_i8(&args);
      if (std::isnan(scales[row])) std::memset(padded, 0, depth);
      std::memcpy(codes + row * depth, padded, depth);
    }
  });
}

}  // namespace mp
