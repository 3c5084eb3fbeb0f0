// AMX: bf16 and int8 tiles.
#define MP_CONVERTS_BF16
#include "kernels/avx512/simd.h"

// The bodies below build on simd.h.
#include "kernels/amx/bf16.h"
#include "kernels/amx/int8.h"
#include "kernels/tables.h"

namespace mp {
namespace {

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

void multiply(const mp_multiply_args* args) {
  const mp_direct_args direct{*args, 0, nullptr};
  multiply_bf16(&direct);
}

// At a depth of 512, a panel of A takes 32 KB of the 48 KB L1 cache.
constexpr mp_gemm_kernel kGemmBf16 = {
    "gemm_bf16_32x32_amx", kBlockSide, kBlockSide, 512,  pack_a<2, kBlockSide>,
    pack_b<2, kBlockSide>, multiply,   enter,      leave};

constexpr mp_direct_kernel kDirect = {scan_rows, multiply_bf16};

constexpr mp_codes_kernel kGemmI8 = {
    "gemm_i8_32x32_amx", kBlockSide,    kBlockSide, CodePacker<TileCodesUnit, kBlockSide>::pack,
    pack_weights,        multiply_int8, enter,      leave};

constexpr mp_backend make_table() {
  mp_backend table = extension_table("amx", &mp_backend::gemm_bf16, &kGemmBf16, &kGemmI8);
  table.direct_bf16 = &kDirect;
  return table;
}

}  // namespace
}  // namespace mp

constexpr mp_backend mp_backend_amx = mp::make_table();
