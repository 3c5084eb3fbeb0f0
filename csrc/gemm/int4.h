// Products with 4-bit weights.
#pragma once

#include "gemm/matrix.h"

namespace mp {

// Up to this many rows read the weights in place. It is the same for every backend, so that their
// bits agree.
constexpr int64_t kInt4InPlaceRows = 16;

mp_int4_panels some_panels(const mp_int4_panels& all, int64_t first, int64_t count);

// Dense rows times the first `channels` of the weights. With `rounds`, the rows become int8.
void multiply_in_place(const Context& context, const Values& input, int64_t rows, bool rounds,
                       const mp_int4_panels& weights, int64_t channels, const Sink& out);

// B of an integer product. Each block is rounded to int8, with a scale for each channel, just
// before its use: a scale for each group would cost most of the unit's rate.
class WidenedSource : public Source {
 public:
  explicit WidenedSource(const mp_int4_panels& weights);

  [[nodiscard]] Bytes memory(const Window& window) const override;
  void widen(const mp_backend& backend, const Window& window, char* panels, int64_t panel_bytes,
             float* factors) const override;

 private:
  const mp_int4_panels weights_;
};

// The weights in fp32. Rows are channels, or else inputs, as the input's gradient needs them.
class DecodedSource : public Source {
 public:
  DecodedSource(const mp_int4_panels& weights, bool rows_are_channels);

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;

 private:
  const mp_int4_panels weights_;
};

// Writes dense rows, one for each of the first `channels`.
void decode_int4(const Context& context, const mp_int4_panels& weights, int64_t channels,
                 float* to);

}  // namespace mp
