// BFMMLA adds the product of two 2 x 4 matrices of bf16 to a 2 x 2 one of fp32. It rounds to odd.
//
// Panels of A and of B are both [quad of k][row][4 values], so a vector is one such matrix.
#if defined(__aarch64__)  // linters open this file on x86 too

#include "kernels/neon/simd.h"

// The bodies below build on simd.h.
#include "kernels/common/words.h"
#include "kernels/neon/results.h"
#include "kernels/tables.h"

namespace mp {
namespace {

constexpr int64_t kTileRows = 8;
constexpr int64_t kTileCols = 12;
constexpr int64_t kQuadBytes = 8;

// Packs two quads of four rows.
template <int64_t Width, bool Transposed, bool Inside>
MP_INLINE void pack_square(WordReader<2>& reader, int64_t row, int64_t word, char* panel) {
  char* const first = panel + word / 2 * Width * kQuadBytes;
  char* const second = first + Width * kQuadBytes;
  U32 lines[kLanes];
  const char* from = reader.corner<Transposed>(row, word);
  MP_UNROLL
  for (int64_t i = 0; i < kLanes; ++i) {
    lines[i] = Inside       ? reader.next<Transposed>(from)
               : Transposed ? reader.across(row, word + i)
                            : reader.along(row + i, word);
  }
  if constexpr (Transposed) {
    store(first, vzip1q_u32(lines[0], lines[1]));
    store(first + kVectorBytes, vzip2q_u32(lines[0], lines[1]));
    store(second, vzip1q_u32(lines[2], lines[3]));
    store(second + kVectorBytes, vzip2q_u32(lines[2], lines[3]));
  } else {
    store(first, join_low_halves(lines[0], lines[1]));
    store(first + kVectorBytes, join_low_halves(lines[2], lines[3]));
    store(second, join_high_halves(lines[0], lines[1]));
    store(second + kVectorBytes, join_high_halves(lines[2], lines[3]));
  }
}

template <int64_t Width, bool Transposed>
void pack_panels(const mp_pack_args args) {
  static_assert(Width % kLanes == 0);
  WordReader<2> reader(args.src);
  for (int64_t row = 0; row < round_up(args.src.rows, Width); row += kLanes) {
    char* panel = advance(args.dst, row / Width * args.panel_bytes + row % Width * kQuadBytes);
    int64_t word = 0;
    for (; reader.covers(row + kLanes, word + kLanes); word += kLanes) {
      pack_square<Width, Transposed, true>(reader, row, word, panel);
    }
    for (; word < reader.words(); word += kLanes) {
      pack_square<Width, Transposed, false>(reader, row, word, panel);
    }
  }
  reader.lower_smallest(args.smallest);
}

template <int64_t Width>
void pack(const mp_pack_args* args) {
  if (args->src.transposed != 0) {
    pack_panels<Width, true>(*args);
  } else {
    pack_panels<Width, false>(*args);
  }
}

MP_INLINE F32 add_product(F32 sums, U32 a, U32 b) {
  asm("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b));
  return sums;
}

// Computes the first RowPairs x 2 rows of the tile at column `col`.
template <int64_t RowPairs>
__attribute__((noinline)) void multiply_tile(const mp_multiply_args& args, int64_t col) {
  constexpr int64_t kColPairs = kTileCols / 2;
  prefetch_results(args, 2 * RowPairs, col, kTileCols);
  F32 sums[RowPairs][kColPairs] = {};
  const char* a = static_cast<const char*>(args.a);
  const char* b = advance(args.b, col / kTileCols * args.b_panel_bytes);
  for (int64_t k = 0; k < args.depth; k += 4) {
    U32 rows[RowPairs];
    MP_UNROLL
    for (int64_t i = 0; i < RowPairs; ++i) rows[i] = load<U32>(a + i * kVectorBytes);
    MP_UNROLL
    for (int64_t j = 0; j < kColPairs; ++j) {
      const U32 columns = load<U32>(b + j * kVectorBytes);
      MP_UNROLL
      for (int64_t i = 0; i < RowPairs; ++i) sums[i][j] = add_product(sums[i][j], rows[i], columns);
    }
    a += kTileRows * kQuadBytes;
    b += kTileCols * kQuadBytes;
  }

  const Results results(args, col);
  MP_UNROLL
  for (int64_t i = 0; i < RowPairs; ++i) {
    MP_UNROLL
    for (int64_t j = 0; j < kColPairs; j += 2) {
      const U32 left = as<U32>(sums[i][j]);
      const U32 right = as<U32>(sums[i][j + 1]);
      results.add(2 * i, 2 * j, as<F32>(join_low_halves(left, right)));
      results.add(2 * i + 1, 2 * j, as<F32>(join_high_halves(left, right)));
    }
  }
}

void multiply(const mp_multiply_args* args) {
  for (int64_t col = 0; col < args->cols; col += kTileCols) {
    if (args->rows > kTileRows / 2) {
      multiply_tile<kTileRows / 2>(*args, col);
    } else {
      multiply_tile<kTileRows / 4>(*args, col);
    }
  }
}

constexpr mp_gemm_kernel kGemmBf16 = {"gemm_bf16_8x12_neon_bf16",
                                      kTileRows,
                                      kTileCols,
                                      1024,
                                      pack<kTileRows>,
                                      pack<kTileCols>,
                                      multiply,
                                      nullptr,
                                      nullptr};

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_neon_bf16 =
    mp::extension_table("neon_bf16", &mp_backend::gemm_bf16, &mp::kGemmBf16);

#endif
