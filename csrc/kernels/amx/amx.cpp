// AMX: bf16 and int8 tiles.
#include "kernels/avx512/simd.h"

// The bodies below build on simd.h.
#include "kernels/amx/block.h"
#include "kernels/amx/int8.h"
#include "kernels/common/pack.h"
#include "kernels/tables.h"
#include "kernels/x86/integer_units.h"

namespace mp {
namespace {

constexpr int64_t kTileBytes = kTileSide * kChunkBytes;

// Loading a shape zeroes every tile, so one shape serves all, and panels are padded to it.
constexpr TileConfig kFullTiles = {
    1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
static_assert(sizeof(TileConfig) <= MP_UNIT_STATE_BYTES);

// oneDNN runs on the same threads, and may count on finding its own shapes still loaded.
void enter(void* state) {
  store_tile_config(state);
  load_tile_config(&kFullTiles);
}

void leave(void* state) {
  if (load<TileConfig>(state).palette != 0) {
    load_tile_config(state);
  } else {
    release_tiles();  // or every context switch would save them
  }
}

// Fetches the next block's sums and this block's destination, a few rows between multiplies:
// all at once would take up the buffers that tile loads need.
class Prefetcher {
 public:
  MP_INLINE Prefetcher(const mp_multiply_args& args, int64_t col)
      : sums_(advance(args.c + col, 4 * kBlockSide)),
        sums_row_bytes_(4 * args.c_stride),
        hint_(args.hint != nullptr ? args.hint + col * args.hint_col_bytes : sums_),
        hint_row_bytes_(args.hint != nullptr ? args.hint_row_bytes : 0),
        hint_half_bytes_(args.hint != nullptr ? kTileSide * args.hint_col_bytes : 0),
        rows_left_(args.rows) {}

  MP_INLINE void fetch_row() {
    if (--rows_left_ < 0) return;
    __builtin_prefetch(sums_);
    __builtin_prefetch(sums_ + kChunkBytes);
    __builtin_prefetch(hint_, 0, 2);
    __builtin_prefetch(hint_ + hint_half_bytes_, 0, 2);
    sums_ += sums_row_bytes_;
    hint_ += hint_row_bytes_;
  }

 private:
  const char* sums_;
  const int64_t sums_row_bytes_;
  const char* hint_;
  const int64_t hint_row_bytes_, hint_half_bytes_;
  int64_t rows_left_;
};

// Computes the block at column `col`.
template <bool HasBottom, bool HasRight>
__attribute__((noinline)) void multiply_tile(const mp_multiply_args& args, int64_t col) {
  const SumBlock<HasBottom, HasRight> sums{args.c + col, 4 * args.c_stride};
  sums.begin(args.accumulate != 0);

  Prefetcher prefetcher(args, col);
  const char* a = static_cast<const char*>(args.a);
  const char* b = advance(args.b, col / kBlockSide * args.b_panel_bytes);
  const char* const a_end = a + ceil_div(args.depth, 2 * kChunkWords) * 2 * kTileBytes;
  // A stays in L1 for the whole run of blocks, while B streams from L2. Tiles are not renamed,
  // so each is loaded just before its first use.
  for (; a < a_end; a += 2 * kTileBytes, b += 2 * kTileBytes) {
    load_tile<kTop>(a, kChunkBytes);
    stream_tile<kLeft>(b, kBWordBytes);
    multiply_bf16_tiles<kTopLeft, kTop, kLeft>();
    prefetcher.fetch_row();
    if constexpr (HasRight) {
      stream_tile<kRight>(b + kChunkBytes, kBWordBytes);
      multiply_bf16_tiles<kTopRight, kTop, kRight>();
    }
    if constexpr (HasBottom) {
      load_tile<kBottom>(a + kTileBytes, kChunkBytes);
      multiply_bf16_tiles<kBottomLeft, kBottom, kLeft>();
      prefetcher.fetch_row();
      if constexpr (HasRight) multiply_bf16_tiles<kBottomRight, kBottom, kRight>();
    }
  }
  sums.end();
}

template <bool HasBottom>
void multiply_rows(const mp_multiply_args& args) {
  for (int64_t col = 0; col < args.cols; col += kBlockSide) {
    if (args.cols - col > kTileSide) {
      multiply_tile<HasBottom, true>(args, col);
    } else {
      multiply_tile<HasBottom, false>(args, col);
    }
  }
}

void multiply(const mp_multiply_args* args) {
  if (args->rows > kTileSide) {
    multiply_rows<true>(*args);
  } else {
    multiply_rows<false>(*args);
  }
}

// At a depth of 512, a panel of A takes 32 KB of the 48 KB L1 cache.
constexpr mp_gemm_kernel kGemmBf16 = {
    "gemm_bf16_32x32_amx", kBlockSide, kBlockSide, 512,  pack_a<2, kBlockSide>,
    pack_b<2, kBlockSide>, multiply,   enter,      leave};

// A few rows would leave most of a tile empty.
constexpr mp_int8_kernel kGemmI8 = {"gemm_i8_32x32_amx",
                                    kBlockSide,
                                    TileKernel::kNoteBytes,
                                    1,
                                    TileKernel::prepare,
                                    TileKernel::multiply,
                                    gemv_i8<VnniUnit>,
                                    enter,
                                    leave};

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_amx =
    mp::extension_table("amx", &mp_backend::gemm_bf16, &mp::kGemmBf16, &mp::kGemmI8);
