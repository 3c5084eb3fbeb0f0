// Rounds rows of values, and packs their codes into panels.
#pragma once

#include "int8/product.h"
#include "runtime/scratch.h"

namespace mp {

// Some rows as codes, in the input's own layout.
struct RoundedRows {
  RoundedRows(Scratch& scratch, int64_t rows, int64_t depth);

  int64_t stride, groups;
  uint8_t* codes;
  int32_t* multipliers;
};

// The rows hold a float type, or int8 codes that are taken as they are.
class RowSource final : public CodeSource {
 public:
  RowSource(const Backend& backend, const mp_block& input, const Coding& coding)
      : backend_(backend), input_(input), coding_(coding) {}

  void round(int64_t first, int64_t rows, const RoundedRows& to, float* scales,
             int64_t scales_stride) const;
  void pack(int64_t group, int64_t first, int64_t rows, const PackedRows& to) const override;

 private:
  void transpose_words(const void* from, int64_t rows, int64_t words, int64_t stride, void* to,
                       int64_t lanes) const;

  const Backend& backend_;
  const mp_block input_;  // not transposed
  const Coding& coding_;
};

}  // namespace mp
