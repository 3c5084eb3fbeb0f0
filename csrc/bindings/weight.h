// Reads a frozen weight from its tensors.
#pragma once

#include "bindings/call.h"
#include "gemm/weight.h"

namespace mp {

// The sides of the blocks that have a scale each. Zeros mean one scale for each row.
using BlockSides = std::pair<int64_t, int64_t>;

// The sizes of packed codes when they are plain. It is empty for codes that are not packed.
using PlainSizes = std::vector<int64_t>;

// Packed codes are [groups, panels, words, MP_PANEL_COLS, 4]. The caller checks the layout of
// others.
Weight read_codes(const Tensor& codes, const PlainSizes& sizes);

Weight read_weight(const Tensor& codes, py::handle scales, const BlockSides& block,
                   const PlainSizes& sizes);

Weight read_matrix(py::handle codes, py::handle scales, const BlockSides& block,
                   const PlainSizes& sizes);

// A Linear's weight that is checked again only if its tensors have changed.
class CheckedWeight {
 public:
  Weight get(py::handle codes, py::handle scales, const BlockSides& block, const PlainSizes& sizes);

 private:
  Witness codes_, scales_;
  BlockSides block_;
  PlainSizes sizes_;
  Weight weight_{};
};

}  // namespace mp
