#include "ops/int8_linear.h"

#include "base/formats.h"
#include "base/threads.h"
#include "gemm/packed.h"
#include "ops/centred_weight.h"

namespace mp {
namespace {

// A dense matrix of `rows` x `depth` values, or `depth` x `rows` if transposed.
MatrixSource unrounded(const Array& matrix, int64_t rows, int64_t depth, bool transposed) {
  return {{matrix.data, matrix.type, matrix.type}, transposed ? 1 : depth, transposed ? rows : 1};
}

Values in_bf16(const Array& array) { return {array.data, array.type, MP_BF16}; }

// The 8-bit copy of the input, as B of the weight's gradient.
class RotatedInput : public Source {
 public:
  RotatedInput(const LinearShape& shape, void* copy)
      : Source({MP_I8, MP_I8}), shape_(shape), panels_(static_cast<char*>(copy)) {
    is_packed = true;
    factor_depth = MP_ROTATED_DEPTH;
  }

  [[nodiscard]] int64_t bytes() const {
    return code_bytes() + 4 * ceil_div(shape_.rows, MP_ROTATED_DEPTH) * shape_.in_features;
  }

  void fill(const Context& context, const Array& input) const {
    constexpr int64_t kTaskFeatures = 128;
    const int64_t features = shape_.in_features;
    const int64_t strips = ceil_div(features, kTaskFeatures);
    parallel_for(
        ceil_div(shape_.rows, MP_ROTATED_DEPTH) * strips, context.threads, [&](int64_t task) {
          const int64_t feature = task % strips * kTaskFeatures;
          const int64_t row = task / strips * MP_ROTATED_DEPTH;
          const Window part{0, feature, min(kTaskFeatures, features - feature), row,
                            min(MP_ROTATED_DEPTH, shape_.rows - row)};
          const char* const from =
              advance(input.data, (row * features + feature) * size_of(input.type));
          rotate_rows(context.backend, {{from, part.rows, part.depth, features, input.type, 1},
                                        panels_ + offset(part),
                                        weight_panel_bytes(shape_.rows),
                                        1,
                                        scales(part),
                                        nullptr});
        });
  }

  [[nodiscard]] const char* panels(const Window& window) const override {
    return panels_ + offset(window);
  }
  const float* factors(const Window& window, float* /*room*/) const override {
    return scales(window);
  }

 private:
  [[nodiscard]] int64_t code_bytes() const {
    return ceil_div(shape_.in_features, MP_PANEL_COLS) * weight_panel_bytes(shape_.rows);
  }
  [[nodiscard]] int64_t offset(const Window& window) const {
    return window.row / MP_PANEL_COLS * weight_panel_bytes(shape_.rows) + window.k * MP_PANEL_COLS;
  }
  [[nodiscard]] float* scales(const Window& window) const {
    return reinterpret_cast<float*>(panels_ + code_bytes()) +
           window.k / MP_ROTATED_DEPTH * shape_.in_features + window.row;
  }

  const LinearShape shape_;
  char* const panels_;
};

void pass_back(const Context& context, const LinearShape& shape, const Array& gradient,
               const Array& weight, const Array& result) {
  const auto& [rows, inputs, outputs, is_transposed] = shape;
  const MatrixSource a = unrounded(gradient, rows, outputs, false);
  const MatrixSource b = unrounded(weight, inputs, outputs, !is_transposed);
  const CentredWeight centred(context.backend, b, inputs, result.count > 0 ? outputs : 0);
  if (!centred.helps()) {
    return multiply_rotated(context, a, b, MatrixSink({result.data, result.type}, inputs), rows,
                            inputs, outputs);
  }
  Scratch scratch;
  auto* const sums = scratch.take<float>(result.count);
  multiply_rotated(context, a, centred, MatrixSink({sums, MP_F32}, inputs), rows, inputs, outputs);
  centred.complete(context, gradient, sums, result);
}

}  // namespace

void multiply_rotated(const Context& context, const Source& a, const Source& b, const Sink& out,
                      int64_t m, int64_t n, int64_t k) {
  const Coding coding{Coding::Rule::kRotated};
  multiply(context, {a, b, out, 1, m, n, k, &coding});
}

int64_t Int8Linear::copy_bytes() const { return RotatedInput(shape_, nullptr).bytes(); }

Scales Int8Linear::forward(const Context& context, const LayerNumerics& /*numerics*/,
                           const Forward& pass) const {
  const auto& [rows, inputs, outputs, is_transposed] = shape_;
  if (pass.copy) {
    is_fp8(pass.copy->type) ? RotatedInput(shape_, pass.copy->data).fill(context, pass.input)
                            : cast(context, pass.input, *pass.copy);
  }
  Scratch scratch;
  const Output out{pass.output.data, pass.output.type, 1.0,
                   widen_bias(context, pass.bias, scratch)};
  if ((products_ & kOutput) == 0) {
    multiply_output(context, in_bf16(pass.input), in_bf16(pass.weight), out);
  } else {
    multiply_rotated(context, unrounded(pass.input, rows, inputs, false),
                     unrounded(pass.weight, outputs, inputs, is_transposed),
                     MatrixSink(out, outputs), rows, outputs, inputs);
  }
  return {1.0F, 1.0F};
}

void Int8Linear::backward(const Context& context, const LayerNumerics& /*numerics*/,
                          const Backward& pass) const {
  const auto& [rows, inputs, outputs, is_transposed] = shape_;
  if (pass.bias_gradient != nullptr)
    channel_sums(context, pass.gradient, channels(), pass.bias_gradient);
  if (pass.input_gradient) {
    const Output out{pass.input_gradient->data, pass.input_gradient->type};
    if ((products_ & kInputGradient) == 0) {
      multiply_input_gradient(context, in_bf16(pass.gradient), in_bf16(pass.weight), out);
    } else {
      pass_back(context, shape_, pass.gradient, pass.weight, *pass.input_gradient);
    }
  }
  if (!pass.weight_gradient) return;
  const Output out{pass.weight_gradient->data, pass.weight_gradient->type};
  if ((products_ & kWeightGradient) == 0) {
    return multiply_weight_gradient(context, in_bf16(pass.gradient), in_bf16(pass.input), out);
  }
  const MatrixSink straight(out, is_transposed ? outputs : inputs);
  const TransposingSink crossed(straight);
  const RotatedInput copy(shape_, pass.input.data);
  const MatrixSource input = unrounded(pass.input, inputs, rows, true);
  multiply_rotated(context, unrounded(pass.gradient, outputs, rows, true),
                   is_fp8(pass.input.type) ? static_cast<const Source&>(copy) : input,
                   is_transposed ? static_cast<const Sink&>(crossed) : straight, outputs, inputs,
                   rows);
}

}  // namespace mp
