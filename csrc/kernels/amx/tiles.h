// The AMX instructions. GCC 12's intrinsics hide their memory accesses from the optimiser, which
// then drops the stores that fill an operand, and they take no template parameter as a tile.
#pragma once

#include <stdint.h>

namespace mp {

// The operand of LDTILECFG.
struct TileConfig {
  uint8_t palette;  // 0: the tiles are not in use
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfig) == 64);

// The emulated build supplies a model of these.
#ifndef MP_EMULATED
// A benchmark turns them into comments, to time all the rest on a CPU that has no tiles.
#ifdef MP_STUBBED_TILES
#define MP_TILE "# "
#else
#define MP_TILE
#endif

namespace {

inline void load_tile_config(const void* from) {
  asm volatile(MP_TILE "ldtilecfg (%0)" : : "r"(from) : "memory");
}

inline void store_tile_config(void* to) {
  asm volatile(MP_TILE "sttilecfg (%0)" : : "r"(to) : "memory");
}

inline void release_tiles() { asm volatile(MP_TILE "tilerelease"); }

template <int Tile>
void zero_tile() {
  asm volatile(MP_TILE "tilezero %%tmm%c0" : : "i"(Tile));
}

template <int Tile>
void load_tile(const void* from, int64_t stride) {
  asm volatile(MP_TILE "tileloadd (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(stride), "i"(Tile)
               : "memory");
}

// For data that is used once, and should not push other lines out of L1.
template <int Tile>
void stream_tile(const void* from, int64_t stride) {
  asm volatile(MP_TILE "tileloaddt1 (%0,%1,1), %%tmm%c2"
               :
               : "r"(from), "r"(stride), "i"(Tile)
               : "memory");
}

template <int Tile>
void store_tile(void* to, int64_t stride) {
  asm volatile(MP_TILE "tilestored %%tmm%c2, (%0,%1,1)"
               :
               : "r"(to), "r"(stride), "i"(Tile)
               : "memory");
}

// Sums += A x B, with bf16 pairs.
template <int Sums, int A, int B>
void multiply_bf16_tiles() {
  asm volatile(MP_TILE "tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

// Sums += A x B, with quads of bytes. Those of A are signed, and those of B unsigned.
template <int Sums, int A, int B>
void multiply_int8_tiles() {
  asm volatile(MP_TILE "tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

}  // namespace
#endif

}  // namespace mp
