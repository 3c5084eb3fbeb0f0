/* A backend in plain C. It brings one fp32 GEMM kernel, and borrows everything else.
 *
 *   cc -O3 -shared -fPIC -I"$(python -m mixprec include-dir)" plain_c.c -o plain_c.so
 *   export MIXPREC_PLUGIN_PATH=$PWD/plain_c.so
 *   python -m mixprec selftest plain_c
 *   MIXPREC_BACKEND=plain_c python train.py
 */
#include <mixprec/kernels.h>

/* A panel holds TILE rows, as [k][row]. A and B have the same layout, so one packer serves. */
enum { TILE = 8 };

static void pack(const mp_pack_args* args) {
  const mp_block src = args->src;
  const float* values = (const float*)src.data;
  const int64_t row_step = src.transposed ? 1 : src.stride;
  const int64_t k_step = src.transposed ? src.stride : 1;
  for (int64_t first = 0; first < src.rows; first += TILE) {
    float* panel = (float*)((char*)args->dst + first / TILE * args->panel_bytes);
    for (int64_t k = 0; k < src.depth; ++k) {
      for (int64_t row = first; row < first + TILE; ++row) {
        *panel++ = row < src.rows ? values[row * row_step + k * k_step] : 0.0F;
      }
    }
  }
}

/* `c` is padded to whole panels, so edges need no code of their own. */
static void multiply(const mp_multiply_args* args) {
  const float* a = (const float*)args->a;
  for (int64_t first = 0; first < args->cols; first += TILE) {
    const float* b = (const float*)((const char*)args->b + first / TILE * args->b_panel_bytes);
    float sums[TILE][TILE] = {{0.0F}};
    for (int64_t k = 0; k < args->depth; ++k) {
      for (int row = 0; row < TILE; ++row) {
        for (int col = 0; col < TILE; ++col)
          sums[row][col] += a[k * TILE + row] * b[k * TILE + col];
      }
    }
    for (int row = 0; row < TILE; ++row) {
      float* c = args->c + row * args->c_stride + first;
      for (int col = 0; col < TILE; ++col)
        c[col] = sums[row][col] + (args->accumulate ? c[col] : 0.0F);
    }
  }
}

static const mp_gemm_kernel gemm = {
    .name = "gemm_f32_8x8_plain_c",
    .mr = TILE,
    .nr = TILE,
    .depth_block = 256,
    .pack_a = pack,
    .pack_b = pack,
    .multiply = multiply,
};

static const mp_backend backend = {
    .abi_version = MP_ABI_VERSION,
    .size = sizeof(mp_backend),
    .name = "plain_c",
    .gemm_f32 = &gemm,
};

const mp_backend* mp_plugin_backend(void) { return &backend; }
