// A weight that is frozen at 8 bits, or at 4.
#pragma once

#include "gemm/matrix.h"

namespace mp {

// `rows` x `cols` int8 or fp8 codes, with a row for each index of the tensor's dimension 0.
struct Weight {
  const void* codes;
  mp_dtype type;
  int64_t rows, cols;
  BlockScales scales;  // without data, the product is that of the codes
  // If not 0, the rows fall into this many equal groups, and the int8 codes of each lie in panels:
  // see MP_PANEL_COLS. Only the integer product reads those.
  int64_t packed_groups = 0;
  // With data, the panels are 4-bit ones, and this describes those of the first group.
  mp_int4_panels int4{};

  [[nodiscard]] bool is_int4() const { return int4.codes != nullptr; }

  // Makes packed codes 4-bit ones. Throws std::invalid_argument unless the two arrays, of `bytes`
  // and `count` values, are those of such a weight.
  void set_int4(int64_t bytes, const void* data, mp_dtype scale_type, int64_t count,
                int64_t group_depth);

  // One of `count` equal shares of the rows: a packed group, or whole blocks of plain codes.
  [[nodiscard]] Weight share(int64_t index, int64_t count) const;

  // Sides of 0 mean one scale for each row. Returns how many scales there must be.
  int64_t set_scales(const float* data, int64_t block_rows, int64_t block_cols);

  // For the float routes, with K along the rows. bf16 is for a product with another bf16 operand.
  [[nodiscard]] Values values(mp_dtype format) const;
};

// Of `rows` x `cols` codes in `groups` groups.
int64_t packed_bytes(int64_t groups, int64_t rows, int64_t cols);

// Writes the panels of plain codes.
void pack_weight(const Context& context, const Weight& weight, int64_t groups, void* to);

// Writes the plain codes of packed ones.
void unpack_weight(const Context& context, const Weight& weight, void* to);

// The same for one row, of weights in one group.
void unpack_row(const char* panels, int64_t panel_bytes, int64_t row, int64_t cols, char* to);

// int8 codes with at most a scale for each row, as B of an integer product. Its batch is the
// groups.
class IntegerSource : public Source {
 public:
  IntegerSource(const Weight& weight, int64_t groups);

  mp_block read(const mp_backend& backend, const Window& window, mp_dtype type,
                void* staging) const override;
  [[nodiscard]] Bytes memory(const Window& window) const override;
  [[nodiscard]] const char* panels(const Window& window) const override;
  const float* factors(const Window& window, float* room) const override;

 private:
  const Weight weight_;
  const int64_t group_rows_;
};

}  // namespace mp
