// Strided matrices as operands.
#pragma once

#include <atomic>

#include "gemm/product.h"
#include "gemm/scales.h"

namespace mp {

// The largest finite magnitude that several threads have seen.
class SharedAmax {
 public:
  void raise(float amax);
  [[nodiscard]] float get() const { return amax_; }

 private:
  alignas(64) std::atomic<float> amax_{0.0F};
};

// Values in memory, and the format that they are rounded to:
// real = round(stored / divisor) * scale.
struct Values {
  const void* data;
  mp_dtype type;
  mp_dtype format;
  float scale = 1.0F;
  // Of 8-bit codes, applied as they are read. With the format bf16, they are split for the fast
  // units, and a block's length along K must suit Traits::factor_depth.
  BlockScales blocks{};
  bool is_divided = false;     // by the scale, as values in fp8 always are
  uint8_t zero_byte = 0;       // what zero is made of, which pads an image
  SharedAmax* amax = nullptr;  // a MatrixSource raises it as it rounds the stored values

  [[nodiscard]] float divisor() const;
  [[nodiscard]] bool is_rounded() const;
  // The arguments that turn runs of these values into `dst_type`, which holds the format.
  [[nodiscard]] mp_convert_args conversion(mp_dtype dst_type) const;
  // Rounds `rows` runs of `cols` values, from the value at `first` on, into fp32. No scale applies.
  void widen(const mp_backend& backend, int64_t first, int64_t rows, int64_t cols, int64_t stride,
             float* to, int64_t to_stride) const;
  // Of a source that reads them.
  [[nodiscard]] Traits traits(bool transposed) const;
};

// Element (row, k) is at row * row_stride + k * k_stride, and one of the strides is 1.
// Values that are not yet in their format are rounded as they are read.
class MatrixSource : public Source {
 public:
  MatrixSource(const Values& values, int64_t row_stride, int64_t k_stride,
               const int64_t* batch_offsets = nullptr);

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;
  [[nodiscard]] Bytes memory(const Window& window) const override;
  [[nodiscard]] mp_few_rows_scaled_args codes(const Window& window) const override;
  const float* factors(const Window& window, float* room) const override;

 private:
  [[nodiscard]] int64_t line_stride() const { return transposed ? k_stride_ : row_stride_; }
  [[nodiscard]] int64_t offset(const Window& window) const;
  [[nodiscard]] const char* address(const Window& window) const;

  Values values_;
  int64_t row_stride_, k_stride_;
  const int64_t* batch_offsets_;
};

}  // namespace mp
