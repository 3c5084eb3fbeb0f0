// The two passes of a layer that multiplies an input by a weight: Linear, convolution or batched
// product. They round the operands, and leave the products to the layer's kind.
#pragma once

#include "ops/operand.h"

namespace mp {

// The scales of input and weight, which a forward pass leaves for its backward pass.
using Scales = std::pair<float, float>;

struct LayerNumerics {
  Rounding input, weight, gradient;
  bool bf16_weight_gradient;  // that product rounds both its operands to bf16 instead
};

struct Forward {
  Array input, weight;
  std::optional<Array> bias;
  std::optional<Array> copy;  // for the rounded input, laid out as the input is
  Array output;
};

struct Backward {
  Array gradient, input, weight;  // the input is read only for the weight's gradient
  std::optional<Array> input_gradient, weight_gradient;
  float* bias_gradient;  // or null
};

class Layer {
 public:
  virtual ~Layer() = default;

  virtual Scales forward(const Context& context, const LayerNumerics& numerics,
                         const Forward& pass) const;
  virtual void backward(const Context& context, const LayerNumerics& numerics,
                        const Backward& pass) const;

  // Each multiplies `out.scale` by the scales of its operands.
  virtual void multiply_output(const Context& context, const Values& input, const Values& weight,
                               Output out) const = 0;
  virtual void multiply_input_gradient(const Context& context, const Values& gradient,
                                       const Values& weight, Output out) const = 0;
  virtual void multiply_weight_gradient(const Context& context, const Values& gradient,
                                        const Values& input, Output out) const = 0;

 protected:
  // Of the output.
  [[nodiscard]] virtual ChannelLayout channels() const = 0;
  // Whether the products read every value of their operands, and through a MatrixSource.
  [[nodiscard]] virtual bool reads_matrices() const { return true; }
  // Whether they read an input's or a gradient's values several times each.
  [[nodiscard]] virtual bool rereads() const { return false; }
};

}  // namespace mp
