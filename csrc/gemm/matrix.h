// Strided matrices as operands and as outputs.
#pragma once

#include "gemm/product.h"
#include "gemm/scales.h"

namespace mp {

// Values in memory, and the format that they are rounded to:
// real = round(stored / divisor) * scale.
struct Values {
  const void* data;
  mp_dtype type;
  mp_dtype format;
  float scale = 1.0F;
  // Of 8-bit codes, applied as they are read. `format` must hold the results.
  BlockScales blocks{};

  // Values stored in fp8 were divided by their scale then.
  [[nodiscard]] float divisor() const;
  [[nodiscard]] bool is_rounded() const;
  // The arguments that turn runs of these values into `dst_type`, which holds the format.
  [[nodiscard]] mp_convert_args conversion(mp_dtype dst_type) const;
};

// Element (row, k) is at row * row_stride + k * k_stride, and one of the strides is 1.
// Values that are not yet in their format are rounded as they are read.
class MatrixSource : public Source {
 public:
  MatrixSource(const Values& values, int64_t row_stride, int64_t k_stride,
               const int64_t* batch_offsets = nullptr);

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;
  [[nodiscard]] bool in_place(mp_dtype type) const override;
  [[nodiscard]] Bytes memory(const Window& window) const override;
  [[nodiscard]] bool rescales() const override { return values_.blocks.data != nullptr; }
  [[nodiscard]] bool has_codes() const override;
  [[nodiscard]] mp_few_rows_scaled_args codes(const Window& window) const override;

 private:
  [[nodiscard]] int64_t offset(const Window& window) const;
  [[nodiscard]] const char* address(const Window& window) const;

  Values values_;
  int64_t row_stride_, k_stride_;
  const int64_t* batch_offsets_;
};

// What is applied to finished sums, and the type that they are rounded to.
struct Output {
  void* data;
  mp_dtype type;
  double scale = 1.0;
  const float* col_bias = nullptr;
  const float* row_bias = nullptr;
  SumScales factors{};

  // Arguments for the epilogue, short of the sums and the destination.
  [[nodiscard]] mp_epilogue_args epilogue() const;
};

class MatrixSink : public Sink {
 public:
  MatrixSink(const Output& output, int64_t row_stride, int64_t batch_stride = 0);

  void store(const mp_backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;
  [[nodiscard]] Hint hint(const Tile& tile) const override;
  [[nodiscard]] bool rescales() const override { return factors_.any(); }

 private:
  [[nodiscard]] char* address(const Tile& tile) const;

  void* data_;
  mp_epilogue_args epilogue_;
  SumScales factors_;
  int64_t batch_stride_;
};

// Swaps rows and columns on the way to another sink.
class TransposingSink : public Sink {
 public:
  explicit TransposingSink(const Sink& target) : target_(target) {}

  void store(const mp_backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;
  [[nodiscard]] bool rescales() const override { return target_.rescales(); }

 private:
  const Sink& target_;
};

}  // namespace mp
