// An operand's block, packed for a kernel.
#pragma once

#include "gemm/route.h"
#include "runtime/scratch.h"

namespace mp {

enum class Side : uint8_t { kA, kB };

// What the guard needs to know of a block that was rounded to int16; see mp_quantize_args.
struct IntegerStats {
  float* step = nullptr;
  float* energy = nullptr;
  float* k_energy = nullptr;
  float* k_residual = nullptr;
};

struct Panels {
  char* data = nullptr;
  int64_t panel_bytes = 0;
  IntegerStats stats;
  uint16_t smallest = 0;  // the least nonzero bf16 magnitude, as bits
};

// Reads a source through a cache-sized staging buffer, and packs it.
class Packer {
 public:
  Packer(const Backend& backend, const Route& route, const Source& source, Side side,
         int64_t max_rows, int64_t max_depth, Scratch& scratch);

  // Room for the statistics of `rows` rows, and the values of `packed_rows`.
  [[nodiscard]] Panels allocate(int64_t rows, int64_t packed_rows, Scratch& scratch) const;

  // Empties `panels`, for a block of this depth.
  void begin(Panels& panels, int64_t depth) const;

  // Packs the window as the block's rows from `first_row`, and writes their values at `to`.
  void pack(const Window& window, Panels& panels, int64_t first_row, char* to) const;

 private:
  void pack_floats(const Window& window, Panels& panels, char* to) const;
  void pack_integers(const Window& window, Panels& panels, int64_t first_row, char* to) const;
  [[nodiscard]] mp_block read_along_k(const Window& window) const;
  [[nodiscard]] int64_t panel_bytes(int64_t depth) const;

  const Backend& backend_;
  const Source& source_;
  const Route route_;
  const Side side_;
  const int64_t width_, max_depth_;
  void (*const pack_)(const mp_pack_args*);
  int64_t piece_rows_, piece_depth_;
  char* staging_;
  int16_t* integers_ = nullptr;
};

}  // namespace mp
