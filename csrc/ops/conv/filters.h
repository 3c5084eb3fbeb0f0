// The filters as the input's gradient needs them: a row for each input channel of a group.
#pragma once

#include "gemm/matrix.h"
#include "ops/conv/geometry.h"

namespace mp {

// K runs over output channels and the taps of one phase, in the order of that phase's patches.
class FlippedFilters : public Source {
 public:
  FlippedFilters(const Values& weight, const ConvShape& shape, const Walks& phase);

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;

 private:
  mp_block gather_as(const mp_backend& backend, const Window& window, mp_dtype type,
                     void* staging) const;

  const Values weight_;
  const bool channels_last_;
  const int64_t filters_;  // in a group
  const int64_t filter_values_, row_stride_;
  std::vector<int64_t> tap_offsets_;
};

}  // namespace mp
