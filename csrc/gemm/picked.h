// Scattered rows of a product as a compact one, so that the guard can redo them together.
#pragma once

#include <vector>

#include "gemm/product.h"

namespace mp {

// Row i is the source's row rows[i], which ascend. It is read as fp32 only.
class PickedSource : public Source {
 public:
  PickedSource(const Source& source, const std::vector<int64_t>& rows)
      : Source(source.format, MP_F32, source.transposed), source_(source), rows_(rows) {}

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;

 private:
  const Source& source_;
  const std::vector<int64_t>& rows_;
};

class PickedSink : public Sink {
 public:
  PickedSink(const Sink& target, const std::vector<int64_t>& rows) : target_(target), rows_(rows) {}

  void store(const mp_backend& backend, const Tile& tile, const float* sums,
             int64_t stride) const override;

 private:
  const Sink& target_;
  const std::vector<int64_t>& rows_;
};

}  // namespace mp
