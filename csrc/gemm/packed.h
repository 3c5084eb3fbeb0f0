// Operands in a kernel's layout: rounded and packed in one pass, with what the guard needs to know.
#pragma once

#include "base/scratch.h"
#include "gemm/plan.h"
#include "gemm/product.h"

namespace mp {

enum class Side : uint8_t { kA, kB };

// 2^127 in bf16, where the search for a least magnitude starts.
constexpr uint16_t kNothingSmall = 0x7F00;

// Of values that were rounded to int16; see mp_quantize_args.
struct IntegerStats {
  float* step = nullptr;
  float* energy = nullptr;
  float* k_energy = nullptr;
  float* k_residual = nullptr;
  double all_noise = 0, all_energy = 0;  // over the rows that have a step
};

// A group of A's rows or a block of B's, over one block of K.
struct Panels {
  const char* data = nullptr;
  int64_t panel_bytes = 0;
  int64_t stride = 0;  // if not 0, the whole panels are not packed: they are rows this far apart
  bool transposed = false;         // of fp32 rows that are not packed
  const char* last = nullptr;      // beside those, the panel for the remaining rows
  const float* factors = nullptr;  // for each row's sums, if any
  float largest_factor = 1.0F;
  uint16_t smallest = 0;  // the least nonzero bf16 magnitude, as bits
  IntegerStats stats;
  char* room = nullptr;
  float* factor_room = nullptr;
};

// Room for several pieces of an operand. Their values follow each other in memory.
class Packed {
 public:
  Packed() = default;
  Packed(const Plan& plan, Side side, int64_t pieces, Scratch& scratch);

  Panels& operator[](int64_t piece) const { return pieces_[piece]; }

 private:
  Panels* pieces_ = nullptr;
};

// One thread's means to pack pieces. It reads the source through a cache-sized buffer.
class Packer {
 public:
  Packer(const Backend& backend, const Plan& plan, const Product& product, Side side,
         Scratch& scratch)
      : Packer(backend, plan, side == Side::kA ? product.a : product.b, product.coding, product.k,
               side, scratch) {}
  Packer(const Backend& backend, const Plan& plan, const Source& source, const Coding* coding,
         int64_t k, Side side, Scratch& scratch);

  // With `may_stay`, rows are not packed if the unit reads them about as fast without.
  void pack(const Window& window, Panels& panels, bool may_stay = false) const;

 private:
  bool leave_staged(const Window& window, Panels& panels) const;
  bool leave_in_place(const Window& window, Panels& panels) const;
  void pack_floats(const Window& window, Panels& panels, char* to) const;
  void pack_integers(const Window& window, Panels& panels, int64_t first_row, char* to) const;
  void pack_codes(const Window& window, Panels& panels, int64_t first_row, char* to) const;
  void pack_rotated(const Window& window, Panels& panels, int64_t first_row, char* to) const;
  void pack_rows(const mp_block& codes, char* to, int64_t panel_bytes) const;
  [[nodiscard]] bool rotates() const {
    return coding_ != nullptr && coding_->rule == Coding::Rule::kRotated;
  }
  [[nodiscard]] mp_block read_along_k(const Window& window) const;

  const Backend& backend_;
  const Plan& plan_;
  const Source& source_;
  const Coding* const coding_;
  const Side side_;
  const int64_t width_, k_;
  int64_t piece_rows_, piece_depth_;
  char* staging_ = nullptr;
  int16_t* integers_ = nullptr;
};

// `rotate`, on any number of rows. It takes its own workspace.
void rotate_rows(const Backend& backend, mp_rotate_args args);

// Of a panel of int8 weights.
constexpr int64_t weight_panel_bytes(int64_t depth) { return MP_PANEL_COLS * round_up(depth, 64); }

}  // namespace mp
