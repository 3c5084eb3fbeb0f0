// The three products of a convolution.
#pragma once

#include "ops/conv/geometry.h"
#include "ops/layer.h"

namespace mp {

// A transposed convolution is the input's gradient of a plain one, and the reverse. Its `shape` is
// that plain one's. The weight may have a scale for each filter.
class Convolution : public Layer {
 public:
  Convolution(const ConvShape& shape, bool transposed) : shape_(shape), transposed_(transposed) {}

  void multiply_output(const Context& context, const Values& input, const Values& weight,
                       Output out) const override;
  void multiply_input_gradient(const Context& context, const Values& gradient, const Values& weight,
                               Output out) const override;
  void multiply_weight_gradient(const Context& context, const Values& gradient, const Values& input,
                                Output out) const override;

 protected:
  [[nodiscard]] ChannelLayout channels() const override;
  [[nodiscard]] bool reads_matrices() const override { return false; }
  [[nodiscard]] bool rereads() const override;

 private:
  const ConvShape shape_;
  const bool transposed_;
};

}  // namespace mp
