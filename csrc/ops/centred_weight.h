// The input's gradient for a weight whose columns lie far from zero, as in a language model's head.
// A softmax's gradient cancels their means, but not the error of rounding them.
#pragma once

#include <vector>

#include "gemm/matrix.h"
#include "gemm/sink.h"
#include "ops/cast.h"

namespace mp {

// Reads a weight less a centre for each row. Its rows are the layer's inputs.
class CentredWeight : public Source {
 public:
  // It has `rows` x `depth` values, of which a sample gives the centres.
  CentredWeight(const Backend& backend, const MatrixSource& weight, int64_t rows, int64_t depth);

  // Whether some row's centre outweighs its spread.
  [[nodiscard]] bool helps() const { return helps_; }

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;
  [[nodiscard]] Bytes memory(const Window& window) const override { return weight_.memory(window); }

  // Stores `sums`, the product of the gradient with this, and the centres' share that they lack.
  void complete(const Context& context, const Array& gradient, const float* sums,
                const Array& result) const;

 private:
  const MatrixSource& weight_;
  const int64_t depth_;
  std::vector<float> centres_;
  bool helps_ = false;
};

}  // namespace mp
