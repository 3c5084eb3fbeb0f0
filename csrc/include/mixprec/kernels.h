/* The kernel table: all that a backend provides, built in or plugged in. Plain C99.
 *
 * Kernels run on the calling thread, may be called from many threads at once, never allocate,
 * and touch no memory beyond what their arguments describe. Strides count elements unless
 * their name says bytes. Pointers have only their element's alignment unless more is stated.
 * Sizes are at least 1. Lines that a kernel only reads may overlap, or have a stride of 0. */
#ifndef MIXPREC_KERNELS_H_
#define MIXPREC_KERNELS_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Changes when an existing field changes. New entries are appended, and found by `size`. */
#define MP_ABI_VERSION 1

/* "Any type" below is any float type: only the entries that name an integer type are given it. */
typedef enum mp_dtype { MP_F32, MP_BF16, MP_F16, MP_E4M3, MP_E5M2, MP_I8, MP_I16, MP_I32 } mp_dtype;

/* dst = round(src / divisor * multiplier, format), over `rows` runs of `cols` elements.
 * The division and the multiplication are fp32's, by positive factors. Rounding is to nearest
 * even. In fp8 a finite `src` saturates, and an infinite one stays so (NaN in E4M3).
 * `format` is `dst_type`, or any type if `dst_type` is MP_F32, or an fp8 type if `dst_type` is
 * MP_BF16. `multiplier` is 1 unless `format` is `dst_type`. */
typedef struct mp_convert_args {
  const void* src;
  void* dst; /* NULL: only take amax */
  int64_t rows, cols, src_stride, dst_stride;
  mp_dtype src_type, format, dst_type;
  float divisor, multiplier;
  float* amax; /* if not NULL, raised to the largest finite |src| */
} mp_convert_args;

/* dst[c][r] = src[r][c], for elements of 2 or 4 bytes. */
typedef struct mp_transpose_args {
  const void* src;
  void* dst;
  int64_t rows, cols, src_stride, dst_stride, element_bytes;
} mp_transpose_args;

/* Part of an operand: rows are output rows (A) or output columns (B), and depth runs along K.
 * Element (row, k) is at row * stride + k, or at k * stride + row if `transposed`. */
typedef struct mp_block {
  const void* data;
  int64_t rows, depth, stride;
  mp_dtype type;
  int transposed;
} mp_block;

/* Packs a block into panels of `mr` (A) or `nr` (B) rows, padded with zeros. A panel's layout
 * is the kernel's own, except that each 32 values of K fill one contiguous piece, of 32 times
 * `mr` or `nr` elements: the driver packs long panels piecewise. It reserves room for a depth
 * rounded up to 32, and does not clear it. */
typedef struct mp_pack_args {
  mp_block src;        /* fp32 for gemm_f32; otherwise 16-bit values, copied as they are */
  void* dst;           /* 64-byte aligned */
  int64_t panel_bytes; /* from one panel to the next: a multiple of 64 */
  uint16_t* smallest;  /* if not NULL, lowered to the bits of the least nonzero bf16 magnitude */
} mp_pack_args;

/* c = (accumulate ? c : 0) + sum over k of a * b, for one A panel and a run of B panels.
 * `rows` is at most `mr`, and `depth` at most `depth_block`. `c` and the scales are padded to
 * whole panels with any values, and the padding of `c` may be overwritten.
 * For gemm_i16, `depth` is at most MP_INTEGER_BLOCK, no row's sum of squares passes INT32_MAX,
 * and the scales are powers of two or 0. The exact sum is rounded once to fp32. */
typedef struct mp_multiply_args {
  const void* a;
  const void* b;
  float* c;
  int64_t rows, cols, depth, b_panel_bytes, c_stride;
  const float* a_scale; /* gemm_i16 only: the sum is multiplied by a_scale[row] * b_scale[col] */
  const float* b_scale;
  int accumulate;
  const char* hint; /* if not NULL, where the results go next: worth a prefetch */
  int64_t hint_row_bytes, hint_col_bytes;
  /* Memory that will be read soon, or is at least harmless to prefetch. The driver expects each
   * B panel to fetch the next 16 bytes for each 4 bytes of a packed row. */
  const char* upcoming;
  /* If not 0, that memory comes in lines of this length, a multiple of 64, `upcoming_stride` bytes
   * apart. Like all the hints, they may be ignored. */
  int64_t upcoming_line_bytes, upcoming_stride;
} mp_multiply_args;

#define MP_UNIT_STATE_BYTES 128

typedef struct mp_gemm_kernel {
  const char* name;
  int64_t mr, nr;      /* 1 to 64 */
  int64_t depth_block; /* the depth that suits the L1 cache: a multiple of 32, up to 2048 */
  void (*pack_a)(const mp_pack_args*);
  void (*pack_b)(const mp_pack_args*);
  void (*multiply)(const mp_multiply_args*);
  /* Optional. They bracket a thread's calls of the three above, and share MP_UNIT_STATE_BYTES,
   * 64-byte aligned. Other entries run in between too. */
  void (*enter)(void* state);
  void (*leave)(void* state);
} mp_gemm_kernel;

#define MP_INTEGER_BLOCK 512
#define MP_DITHER_PERIOD 1024

/* Turns bf16 rows of up to MP_INTEGER_BLOCK values into int16: q = round(x / step + dither).
 * A row's step is the least power of two that keeps |x / step| under 32766 and its L2 norm
 * under 46300. A row of zeros gets step 0. So does a row whose largest magnitude is not
 * from 2^-45 to under 2^45, or is NaN: it is written as zeros, with infinite energy, and adds
 * nothing to the sums per k. */
typedef struct mp_quantize_args {
  const uint16_t* src;
  int16_t* dst; /* may be src; rows are padded to a multiple of 32, which may be overwritten */
  int64_t rows, depth, src_stride, dst_stride;
  /* MP_DITHER_PERIOD + MP_INTEGER_BLOCK values between -1/2 and 1/2. Row r reads from
   * (16 * (phase + r)) % MP_DITHER_PERIOD on, in any order within each 32. */
  const float* dither;
  int64_t phase;
  float* step;   /* per row */
  float* energy; /* per row: the sum of squares */
  /* Per k, padded to a multiple of 32, in one fixed order within each 32, summed over rows: */
  float* k_energy;   /* += x^2 */
  float* k_residual; /* += |x / step - q| * step^2 */
} mp_quantize_args;

/* Adds the squares of fp32 sums to their row's and their column's total. Rows of `sums` and
 * `col_energy` are padded to a multiple of 16 columns with any values, which must be kept. */
typedef struct mp_measure_args {
  const float* sums;
  int64_t rows, cols, stride;
  float* row_energy;
  float* col_energy;
} mp_measure_args;

/* dst = (sums * scale[0]) * scale[1] + bias in fp32, rounded to fp32, bf16 or fp16.
 * The last two steps may fuse. `sums_stride` may be 0. */
typedef struct mp_epilogue_args {
  const float* sums;
  void* dst;
  int64_t rows, cols, sums_stride, dst_stride;
  mp_dtype dst_type;
  float scale[2];        /* two factors, since their product may not fit fp32 */
  const float* row_bias; /* at most one of the two is not NULL */
  const float* col_bias;
} mp_epilogue_args;

/* GEMV, for a few rows: sums[r][n] += sum over k of x[r][k] * w(n, k), with w of any type in place.
 * Rows of `x` and of `sums` are padded to a multiple of 32. If w is transposed, the padding
 * holds any values and that of `sums` may be overwritten. If not, that of `x` holds zeros and
 * that of `sums` must keep its values. */
typedef struct mp_few_rows_args {
  const float* x;
  mp_block w;
  float* sums;
  int64_t rows, x_stride, sums_stride;
} mp_few_rows_args;

/* dst = (src * row_scales[row]) * col_scales[col] in fp32, where NULL stands for ones.
 * `src_type` is any type or MP_I8. `dst_type` is fp32, or bf16 if that holds every result.
 * `dst` may be `src` if both have the same type and stride. */
typedef struct mp_rescale_args {
  const void* src;
  void* dst;
  int64_t rows, cols, src_stride, dst_stride;
  mp_dtype src_type, dst_type;
  const float* row_scales;
  const float* col_scales;
} mp_rescale_args;

/* As few_rows, where w is fp8 or MP_I8 and not transposed, and w(n, k) counts
 * scales[(first_row + n) / block_rows * scales_stride + (first_k + k) / block_depth] times.
 * `first_k` and `block_depth` are multiples of 32. A scale may be applied to its block's sum. */
typedef struct mp_few_rows_scaled_args {
  mp_few_rows_args product;
  const float* scales;
  int64_t scales_stride, block_rows, block_depth, first_row, first_k;
} mp_few_rows_scaled_args;

/* With in = input + row * input_row_stride + col * input_col_stride, and out likewise:
 *   depthwise:          out[c] = sum over taps t of in[input_offsets[t] + c] * w(t, c)
 *   depthwise_gradient: w(t, c) += sum over rows and columns of in[input_offsets[t] + c] * out[c]
 * where w(t, c) is weights[weight_offsets[t] + c]. `channels` is a multiple of 16. */
typedef struct mp_depthwise_args {
  const float* input;
  float* weights;
  float* output;
  const int64_t* input_offsets;
  const int64_t* weight_offsets;
  int64_t taps, rows, cols, channels;
  int64_t input_row_stride, input_col_stride, output_row_stride, output_col_stride;
} mp_depthwise_args;

/* Casts one row of blocks, each `rows` x `block_cols`, to or through the fp8 `format`.
 * A block's scale is its finite amax / the format's maximum, kept from 2^-110 to 2^119 (E4M3) or
 * 2^112 (E5M2), and rounded up if `power_of_two`. It is 1 if that amax is 0.
 *   float to bf16 or fp32: dst = round(src / scale, format) * scale
 *   float to fp8:          dst = round(src / scale, format), and `scales` is written
 *   fp8 to bf16 or fp32:   dst = src * scale, and `scales` is read
 * `block_cols` is 1 or, in the first case only, a multiple of 32. */
typedef struct mp_block_cast_args {
  const void* src;
  void* dst;
  float* scales;
  int64_t rows, cols, stride, block_cols; /* src and dst have the same stride */
  mp_dtype src_type, format, dst_type;
  int power_of_two;
} mp_block_cast_args;

typedef enum mp_update_rule { MP_SGD, MP_ADAGRAD, MP_ADAM } mp_update_rule;

/* One optimizer step in fp32, on `count` weights w. Multiplies and adds may fuse.
 *   g = sign * gradient + decay * w (no second term if decay is 0), and then w *= shrink
 *   SGD:     with `mean`: mean = mean_keep * mean + mean_gain * g, and then
 *            g = nesterov ? g + mean_keep * mean : mean.  w -= rate * g
 *   Adagrad: square += g^2.  w -= rate * g / (sqrt(square) + epsilon)
 *   Adam:    mean += mean_gain * (g - mean), square = square_keep * square + square_gain * g^2,
 *            with `peak`: peak = max(peak, square), which then stands in for square.
 *            w -= rate * mean / (sqrt(square) * root_scale + epsilon)
 * So Adam's `mean_gain` is 1 - beta1, `square_keep` is beta2, and SGD's `mean_keep` is momentum.
 * With `low`, the bits of w are (weight << 16) + low: `weight` is w rounded to bf16, ties away
 * from zero. A `low` that would make NaN of an infinite weight, or is beside a zero, counts as 0.
 * Without, w is `weight`, and element i is stored as (bits + (h(noise + i) >> 16)) >> 16, where
 * h(x) is x *= 0x9E3779B1, x ^= x >> 15, x *= 0x85EBCA6B, x ^= x >> 13, x *= 0xC2B2AE35.
 * Either way NaN stays NaN. */
typedef struct mp_update_args {
  uint16_t* weight;
  int16_t* low;
  const void* gradient;
  float* mean;
  float* square;
  float* peak;
  int64_t count;
  mp_dtype gradient_type; /* bf16 or fp32 */
  mp_update_rule rule;
  int nesterov;
  uint32_t noise;
  float sign, decay, shrink, rate, epsilon;
  float mean_keep, mean_gain, square_keep, square_gain, root_scale;
} mp_update_args;

#define MP_INT8_GROUP 32
#define MP_INT8_BLOCK 512
#define MP_INT8_CHANNELS 64

typedef enum mp_int8_rule { MP_GIVEN_SCALE, MP_ROW_SCALE, MP_GROUP_SCALES } mp_int8_rule;

/* Rounds rows of fp32, bf16 or fp16 to 8-bit codes, to nearest even, in unfused fp32 arithmetic.
 * The peak of some values is the largest |a|, |b| or |a + b| of their pairs (2i, 2i + 1), which is
 * taken as 2 * ((|a| / 4 + |b| / 4) + |a / 4 + b / 4|). Their step is peak / 126.
 *   MP_GIVEN_SCALE:  code = x / scale + zero, held from `least` to `least` + 255.
 *   MP_ROW_SCALE:    scale = the row's step, and code = x * (1 / scale).
 *   MP_GROUP_SCALES: each MP_INT8_BLOCK of a row has scale = its step / 256, and each
 *                    MP_INT8_GROUP the multiplier m = ceil(its step / scale), from 1 to 256.
 *                    code = x * (1 / (m * scale)).
 * A chosen scale is at least 2^-126. The scale that is written for values that are not all finite
 * is NaN, and their codes and multipliers are then any valid ones. */
typedef struct mp_round_i8_args {
  const void* src;
  uint8_t* dst; /* rows are padded to whole groups, with the code of zero */
  int64_t rows, depth, src_stride, dst_stride;
  mp_dtype src_type;
  mp_int8_rule rule;
  float scale;
  int32_t zero, least;
  float* scales;        /* [block][row], with one block unless the rule is MP_GROUP_SCALES */
  int32_t* multipliers; /* [row][group], padded to whole blocks */
  int64_t scales_stride, multipliers_stride;
} mp_round_i8_args;

/* Input rows in panels of `lanes` rows, over at most MP_INT8_BLOCK values of K. Code (row, k) of a
 * panel is its byte k / 4 * 4 * lanes + 4 * row + k % 4. Panels are 64-byte aligned, and padded
 * with any codes to whole panels and to a depth that is a multiple of 64. */
typedef struct mp_int8_panels {
  const uint8_t* codes;
  /* NULL means ones. Otherwise [panel][16 groups][lanes], from 1 to 256 wherever a group has
   * values, and the codes are signed and from -127 to 127. */
  const int32_t* multipliers;
  void* notes; /* `note_bytes` for each panel, 64-byte aligned: `prepare` writes them */
  int64_t rows, depth, panel_bytes;
  int is_unsigned;
} mp_int8_panels;

/* sums[n][row] (+)= sum over k of multiplier * code * weights[n][k], exactly, modulo 2^32.
 * `sums` is padded to MP_INT8_CHANNELS rows of whole panels, and its padding may be overwritten. */
typedef struct mp_multiply_i8_args {
  mp_int8_panels input;
  const int8_t* weights;
  int32_t* sums;
  int64_t channels, weights_stride, sums_stride; /* at most MP_INT8_CHANNELS channels */
  int accumulate;
  void* workspace;        /* MP_INT8_CHANNELS * MP_INT8_BLOCK bytes, 64-byte aligned */
  const int8_t* upcoming; /* the next call's weights, or an address that is harmless to prefetch */
  const char* hint;       /* if not NULL, where the results go next: worth a prefetch */
  int64_t hint_row_bytes, hint_channel_bytes;
} mp_multiply_i8_args;

/* sums[s][row][n] = sum of x[row][k] * weights[n][k] over the s-th `span` of K, modulo 2^32.
 * `rows` is at most 4, and `span` a multiple of 64. Rows of `x` are padded with zeros to a
 * multiple of 64, and hold no -32768. */
typedef struct mp_few_rows_i8_args {
  const int16_t* x;
  const int8_t* weights;
  int32_t* sums;
  int64_t rows, channels, depth, span, x_stride, weights_stride, sums_stride;
  /* If not NULL, `x` again as codes[row][k] * multipliers[row][k / 2], with rows of `x_stride`
   * and half as many values. No pair of codes adds up to more than 128 in magnitude. */
  const int8_t* codes;
  const int16_t* multipliers;
  const int32_t* totals; /* [s][row]: the sums of `x` */
} mp_few_rows_i8_args;

typedef struct mp_int8_kernel {
  const char* name;
  int64_t lanes;      /* a multiple of 8, up to 64 */
  int64_t note_bytes; /* a multiple of 64, up to 65536 */
  int takes_unsigned;
  void (*prepare)(const mp_int8_panels*); /* runs once on panels, before any `multiply` */
  void (*multiply)(const mp_multiply_i8_args*);
  void (*few_rows)(const mp_few_rows_i8_args*);
  void (*enter)(void* state); /* optional, around `multiply`, as in mp_gemm_kernel */
  void (*leave)(void* state);
} mp_int8_kernel;

/* In unfused fp32: t = ((sums[n][row] + offset[n]) * weight_scale[n]) * input_scale[row], and
 * t += partial[n][row] if `accumulate`. Without `dst`, t goes to `partial`. With it, t + bias[n]
 * is rounded to fp32, bf16 or fp16 at dst[n][row], or at dst[row][n] if `transposed`.
 * The rows of `sums`, `partial` and `input_scale` have 32 values to spare, which `partial` may
 * lose. `offset` and `bias` may be NULL, and `channels` is at most MP_INT8_CHANNELS. */
typedef struct mp_finish_i8_args {
  const int32_t* sums;
  float* partial; /* with the stride of `sums` */
  void* dst;
  int64_t channels, rows, sums_stride, dst_stride;
  mp_dtype dst_type;
  int transposed, accumulate;
  const int32_t* offset;
  const float* weight_scale;
  const float* input_scale;
  const float* bias;
} mp_finish_i8_args;

/* The output stage. In unfused fp32, (sums * col_scales[col]) * row_scales[row] + addend + bias is
 * rounded to fp32, bf16 or fp16 at `dst`. `sums_stride` may be 0, and `addend` may be `dst`. */
typedef struct mp_sink_args {
  const float* sums;
  void* dst;
  int64_t rows, cols, sums_stride, dst_stride, addend_stride;
  mp_dtype dst_type;
  float scale[2]; /* they stand in for `col_scales` and `row_scales` that are NULL */
  const float* col_scales;
  const float* row_scales;
  const float* addend;   /* may be NULL */
  const float* row_bias; /* at most one of the two is not NULL; with neither, the bias is +0 */
  const float* col_bias;
} mp_sink_args;

/* As gemm_bf16's `multiply`, with two more ways to save a pass over memory. */
typedef struct mp_direct_args {
  mp_multiply_args product;
  /* If not 0, `a` is not a panel but `mr` rows this far apart, and `depth` a multiple of 32. */
  int64_t a_stride;
  /* If not NULL, the sums go through it, and `c` is left with any values. Its `sums`,
   * `sums_stride`, `rows` and `cols` are ignored. */
  const mp_sink_args* sink;
} mp_direct_args;

/* It runs between the `enter` and `leave` of the same table's gemm_bf16, on its panels. */
typedef struct mp_direct_kernel {
  /* Lowers `smallest` as packing would, for rows that are not transposed. */
  void (*scan)(const mp_block* src, uint16_t* smallest);
  void (*multiply)(const mp_direct_args*);
} mp_direct_kernel;

#define MP_INT8_DEPTH 65536
#define MP_INT16_LIMIT 32512

/* Rounds rows of fp32, bf16 or fp16 to integers that mostly fit a byte, in unfused fp32 arithmetic
 * and to nearest even: code = x * (1 / scale). `depth` is at most MP_INT8_DEPTH.
 * Let p be the peak of each MP_INT8_GROUP (see mp_round_i8_args), P the largest or else 2^-115,
 * and r = trunc(p * (1024 / P)) + 1. Sums and means run over the groups whose p is not 0.
 *   finest  = max(P / MP_INT16_LIMIT, (sum of r) / 500000 * (P / 1024), 2^-126)
 *   typical = min(sqrt(mean of r^2) * (P / 1024), 1.25 * G, P) / 128
 * where the upper 16 bits of G are the mean of those of p, rounded down. No finer scale would keep
 * every product's sum within int32. The scale is the larger of the two, times 1.25 up to three
 * times: the first at which at most one code in 32 exceeds 128 in magnitude. If there is none, it
 * is the finest. A row that is not all finite gets NaN, and zeros. */
typedef struct mp_round_i16_args {
  const void* src;
  int16_t* dst; /* rows are padded to whole groups, with zeros */
  int64_t rows, depth, src_stride, dst_stride;
  mp_dtype src_type;
  float* scales;
} mp_round_i16_args;

#define MP_IMAGE_VALUES 32768

typedef struct mp_code_counts {
  int64_t values; /* that are not zero */
  int64_t codes;  /* that are not `zero` */
  int64_t energy; /* the sum of (code - zero)^2 */
  int64_t faults; /* not 0 if a value is not finite; the other three then mean nothing */
} mp_code_counts;

/* As `round_i8` with MP_GIVEN_SCALE and a `least` of -128, on up to MP_IMAGE_VALUES of an image.
 * Rows are positions, and the depth is channels. Code (row, k) goes to row * dst_stride + k, with
 * no padding. A value that is not finite gets any code. */
typedef struct mp_round_image_args {
  mp_block src; /* fp32, bf16 or fp16 */
  int8_t* dst;
  int64_t dst_stride;
  float scale;
  int32_t zero; /* -128 to 127 */
  /* Added to: one for each `group_depth` channels, which divides the depth. */
  mp_code_counts* counts;
  int64_t group_depth;
} mp_round_image_args;

/* Packed int8 weights lie in panels of MP_PANEL_COLS channels, padded with weights of zero to a
 * depth that is a multiple of 64. Weight (n, k) of a panel, plus 128, is its unsigned byte
 * k / 4 * 64 + 4 * n + k % 4. */
#define MP_PANEL_COLS 16

/* Packs up to `mr` rows of MP_I8 or MP_I16 codes, not transposed, as the values code - zero.
 * Those are at most MP_INT16_LIMIT in magnitude. The panel's layout is the kernel's own. */
typedef struct mp_pack_codes_args {
  mp_block src; /* at most MP_INT8_DEPTH deep */
  void* dst;    /* 64-byte aligned, with room for MP_CODE_PANEL_BYTES(mr, depth) */
  int32_t zero;
} mp_pack_codes_args;

#define MP_CODE_PANEL_BYTES(mr, depth) (1024 + 2 * (mr) * (((depth) + 63) / 64 * 64))

/* Memory that goes with a product's sums, which a kernel may prefetch but never reads: where they
 * will be stored, and an operand that they will meet. They end at the first NULL. */
typedef struct mp_hint {
  const char* places[2];
  int64_t row_bytes, col_bytes;
} mp_hint;

/* Sends the sums over k of value * weight, modulo 2^32 and then rounded to fp32, through `sink`.
 * That gives `rows` and `cols`, and its `sums` are ignored. If its `dst_type` is MP_I32, the
 * integers themselves are stored, plus those of an `addend`. */
typedef struct mp_multiply_codes_args {
  const void* a; /* one panel of codes */
  const uint8_t* b;
  int64_t depth, b_panel_bytes;
  mp_sink_args sink;
  /* Memory that will be read soon. If it is NULL, `b` itself is likely far away. */
  const char* upcoming;
  int64_t upcoming_bytes;
  mp_hint hint;
} mp_multiply_codes_args;

typedef struct mp_codes_kernel {
  const char* name;
  int64_t mr, nr; /* 1 to 64; `nr` is the multiple of MP_PANEL_COLS that it prefers */
  void (*pack_a)(const mp_pack_codes_args*);
  void (*pack_b)(const mp_pack_args*); /* MP_I8 rows, not transposed, to panels of weights */
  void (*multiply)(const mp_multiply_codes_args*);
  void (*enter)(void* state); /* optional, as in mp_gemm_kernel */
  void (*leave)(void* state);
} mp_codes_kernel;

typedef enum mp_function {
  MP_ADD,
  MP_SUBTRACT,
  MP_MULTIPLY,
  MP_DIVIDE,
  MP_MAXIMUM, /* these two keep a NaN of `a` */
  MP_MINIMUM,
  MP_RSQRT, /* from here on, `b` is ignored */
  MP_SIGMOID,
  MP_TANH,
  MP_SILU,
  MP_GELU,
  MP_GELU_TANH,
  MP_SILU_SLOPE, /* the derivatives of the three above */
  MP_GELU_SLOPE,
  MP_GELU_TANH_SLOPE
} mp_function;

/* dst = function(a, b), in fp32. Up to MP_MINIMUM the result is correctly rounded. The others may
 * be off by 1e-6 of the result and, from MP_SIGMOID on, by 2e-7 more, or 2e-7 of `a` for SiLU and
 * the GELUs, or 1e-6 for their slopes. `dst` may be `a` or `b`, with the same strides. */
typedef struct mp_pointwise_args {
  const float* a;
  const float* b;
  float* dst;
  int64_t rows, cols, a_stride, b_stride, dst_stride; /* those of `a` and `b` may be 0 */
  int64_t b_step;                                     /* from column to column: 1 or 0 */
  mp_function function;
} mp_pointwise_args;

/* For each row, dst = x / sqrt(mean of x^2 + epsilon), where x is `src`, less its mean if
 * `centres`. `dst` may be `src`, with the same stride. */
typedef struct mp_normalize_args {
  const float* src;
  float* dst;
  int64_t rows, cols, src_stride, dst_stride;
  float epsilon;
  int centres;
  float* factors; /* if not NULL, set to each row's 1 / sqrt(...) */
} mp_normalize_args;

/* Turns each row g of `gradient` into that of the input of `normalize`, whose results y were then
 * multiplied by `weight`. With h = g * weight, it is (h - y * mean(h * y) - mean(h)) * factor,
 * where the last mean counts only if `centres`. g * y and g are added to the two totals. */
typedef struct mp_normalize_gradient_args {
  float* gradient;
  const float* normalized;
  const float* factors;
  const float* weight;
  float* weight_totals;
  float* bias_totals;
  int64_t rows, cols, stride; /* all rows are padded with zeros to a multiple of 16 */
  int centres;
} mp_normalize_gradient_args;

/* values[i] *= h(first + i) >> 8 < threshold ? 0 : gain, where h(x) is, modulo 2^32:
 * x = (x + key[0]) * 0x9E3779B1, x = ((x ^ x >> 15) + key[1]) * 0x85EBCA6B,
 * x = (x ^ x >> 13) * 0xC2B2AE35. */
typedef struct mp_dropout_args {
  float* values;
  int64_t count;
  uint32_t first, key[2], threshold;
  float gain;
} mp_dropout_args;

#define MP_ROTATED_ROWS 32
#define MP_ROTATED_DEPTH 512
#define MP_ROTATION_SIGNS 0x6B1D9C72U

/* Rotates rows of fp32, bf16 or fp16, and rounds them to int8, in unfused fp32 arithmetic.
 * A row is padded with zeros to a multiple of 64. In each 32 values, value i is multiplied by 2^-6,
 * and by -1 if bit i of MP_ROTATION_SIGNS is set. Then, for d = 1, 2, 4, 8 and 16, each two values
 * (a, b) that lie d apart become (a + b, a - b). A code is y * (1 / step), rounded to nearest even.
 *   Weights: step = the row's amax / 127, and scale = 16 * step. `dst` is their panels, see
 *            MP_PANEL_COLS, and `dst_stride` the bytes of one.
 *   Others:  step = the largest |a|, |b| or |a + b| of the pairs (2i, 2i + 1), / 126, and
 *            scale = 8 * step. `dst` is rows.
 * A step is at least 2^-126. A row that is not all finite gets a scale of NaN, and zeros. */
typedef struct mp_rotate_args {
  mp_block src; /* at most MP_ROTATED_ROWS x MP_ROTATED_DEPTH */
  void* dst;
  int64_t dst_stride;
  int as_weights;
  float* scales;
  float* workspace; /* for that many values, 64-byte aligned */
} mp_rotate_args;

#define MP_MOMENT_BLOCK 256

/* Optimizer state at 8 bits. The level of a value is the bits of its magnitude >> 20: its exponent
 * and three bits of fraction. A block's `top` is its amax, rounded up to a level. A code is
 * level - top's level + 255, or + 127 and the sign as its bit 7 if `is_signed`. Code 0 is zero.
 * To encode value i, 16 * (h(noise + i) >> 16) is first added to its bits, with the h of
 * mp_update_args. What is too small for code 1 becomes zero if `is_signed`, and otherwise only zero
 * does. NaN stays NaN. */
typedef struct mp_moments_args {
  float* values;
  uint8_t* codes;
  float* tops;
  int64_t blocks;
  int is_signed, encodes;
  uint32_t noise;
} mp_moments_args;

/* One query of an online softmax. It starts with a `peak` of minus infinity and a `total` of 0. */
typedef struct mp_softmax_row {
  const void* mask; /* NULL, or a value for each key before `end` */
  int64_t end;      /* the keys from here on are hidden. It is from 0 to `cols`. */
  float peak, total;
} mp_softmax_row;

/* Takes a block of keys into an online softmax. A key's logit is s = score * scale, or
 * cap * tanh(s / cap) if `cap` is not 0, plus its mask. A mask of MP_I8 hides the keys at its
 * zeros. `peak` is raised to the largest logit, and each score becomes exp(logit - peak), or 0 if
 * that is under 2^-100 or the key is hidden. `total` and the row of `sums` are multiplied by
 * exp(old peak - peak), and then the new scores are added to `total`.
 * Rows of `scores` and `sums` are padded to a multiple of 32. The former's padding becomes zeros.
 */
typedef struct mp_softmax_args {
  float* scores;
  float* sums;
  mp_softmax_row* queries;
  int64_t rows, cols, stride, sums_cols, sums_stride;
  float scale, cap;
  mp_dtype mask_type; /* fp32, bf16, fp16 or MP_I8 */
} mp_softmax_args;

/* As the same table's gemm_f32 `multiply`, for any number of rows of A that are not packed. They
 * lie as in an mp_block, and are padded to a multiple of `mr` with any values. */
typedef struct mp_direct_f32_args {
  mp_multiply_args product;
  int64_t a_stride;
  int a_transposed;
} mp_direct_f32_args;

/* sums[f][p] = sum over k of weights(f, k) * input[offsets[k] + p], in fp32. */
typedef struct mp_correlate_args {
  const float* input;
  const int64_t* offsets;
  mp_block weights;
  float* sums;
  int64_t positions, sums_stride; /* `positions` is a multiple of 16 */
} mp_correlate_args;

/* 4-bit weights: w(n, k) = scale * (code - zero / 16), with a scale and a zero for each channel and
 * each `group_depth` of K. Panels of MP_PANEL_COLS channels follow each other. A panel starts with
 * its zeros, as bytes [group][channel]. Then comes a line of 64 bytes for each 8 of K: code (n, k)
 * is in its byte 4 * n + k % 4, in the low half if k % 8 < 4. Padding holds any values. */
typedef struct mp_int4_panels {
  const uint8_t* codes;
  const void* scales;                 /* [panel][group][channel], as fp32, bf16 or fp16 */
  int64_t panels, depth, group_depth; /* `group_depth` is a multiple of 32 */
  mp_dtype scale_type;
} mp_int4_panels;

#define MP_INT4_ZERO_BYTES(groups) (((groups) + 3) / 4 * 64)
#define MP_INT4_PANEL_BYTES(groups, depth) (MP_INT4_ZERO_BYTES(groups) + ((depth) + 31) / 32 * 256)
#define MP_INT4_ROWS 4

/* Up to MP_INT4_ROWS rows times 4-bit weights in place. Rows of `x` are padded with zeros to a
 * multiple of 32. `totals` and `steps` are [row][piece], for each piece of 32 values.
 * sums[row][n] is the sum over the pieces of ((sum of x * code) - zero * total) * (scale * step).
 *   multiply_i4: `x` is int8, from -127 to 127. The fp32 steps are unfused, and in the order of K.
 *   few_rows_i4: `x` is fp32, and there is no `step`. */
typedef struct mp_multiply_i4_args {
  mp_int4_panels weights;
  const void* x;
  const float* totals; /* a sixteenth of the sum of `x` */
  const float* steps;
  float* sums;
  int64_t rows, x_stride, sums_stride;
} mp_multiply_i4_args;

/* Rounds 4-bit weights to panels of int8, see MP_PANEL_COLS, in unfused fp32 arithmetic. A
 * channel's step is the largest magnitude that its codes can stand for, / 127, and at least 2^-126.
 * It is NaN if that is not finite, and its weights are then any. With m = scale / step * 256, a
 * byte is (code * round(m) + round(32896 - m * (zero / 16))) >> 8. */
typedef struct mp_widen_i4_args {
  mp_int4_panels weights;
  uint8_t* dst;
  int64_t panel_bytes;
  float* steps;
} mp_widen_i4_args;

/* One pass of BatchNorm or of its gradient, in fp32. A channel is a row, or a column if `across`.
 * Let d = input - centre. Let t be `other`, or d if that is NULL, and 0 wherever `gate` <= 0.
 *   With `totals`: t is added to its channel's total, and t * d to its product. Any `dst` gets t.
 *                  `slopes`, `offsets` and `weights` are NULL.
 *   Without:       dst = d * slope + offset or, if there is an `other`, (that + t) * weight. With
 *                  `has_relu`, negative results become 0. */
typedef struct mp_batch_norm_args {
  const void *input, *other, *gate; /* the last two may be NULL */
  void* dst;
  mp_dtype input_type, other_type, gate_type, dst_type; /* fp32, bf16 or fp16 */
  int64_t rows, cols, stride;                           /* of all four */
  int across, has_relu;
  const float *centres, *slopes, *offsets, *weights; /* one value for each channel */
  float *totals, *products;
} mp_batch_norm_args;

/* `count` steps of a sum, and where the first one reads each operand. */
typedef struct mp_run {
  int64_t a_bytes, b_bytes, count;
} mp_run;

#define MP_INDIRECT_COLS 32

/* A product whose rows of A lie anywhere, as an image's patches do. Each row sums over all the
 * runs, of which there may be none. Step s of a run reads row r of A from the byte
 * a_row_bytes[r] + a_bytes + s * a_step_bytes on. The sums go through `sink`, to its row
 * targets[r]. That has fp32 or bf16 results, no `col_scales`, `row_scales` or `row_bias`, and an
 * `addend` only if it is `dst`. Its `sums` are ignored, and no two targets are the same.
 *   indirect_bf16:  a step is a pair of bf16 values, and may flush subnormals. The pair that column
 *                   n meets is at b_bytes + n / MP_INDIRECT_COLS * b_panel_bytes +
 *                   4 * (s * MP_INDIRECT_COLS + n % MP_INDIRECT_COLS). B has whole panels.
 *   depthwise_bf16: a run is one step, with a bf16 value for each column. Column n meets the fp32
 *                   value at b_bytes + n % 2 * b_panel_bytes + n / 2 * 4. B is padded to a multiple
 *                   of MP_INDIRECT_COLS columns. */
typedef struct mp_indirect_args {
  const void *a, *b;
  const int64_t *a_row_bytes, *targets;
  const mp_run* runs;
  int64_t run_count, a_step_bytes, b_panel_bytes;
  mp_sink_args sink;
  const char* upcoming; /* memory that will be read soon, and is worth a prefetch */
  int64_t upcoming_bytes;
} mp_indirect_args;

/* Pairs the bf16 values of two matrices. Those at (row, col) go to the 32-bit word
 * col / MP_INDIRECT_COLS * panel_stride + row * dst_stride + col % MP_INDIRECT_COLS. */
typedef struct mp_pair_args {
  const uint16_t *first, *second;
  uint32_t* dst;
  int64_t rows, cols, src_stride, dst_stride, panel_stride;
  uint16_t* smallest; /* as in mp_pack_args, and not NULL */
} mp_pair_args;

typedef struct mp_indirect_kernel {
  /* As in mp_direct_kernel, for rows of any length and stride. */
  void (*scan)(const mp_block* src, uint16_t* smallest);
  void (*pack_b)(const mp_pack_args*); /* into the panels of mp_indirect_args, aligned to 64 */
  void (*pair)(const mp_pair_args*);
  void (*multiply)(const mp_indirect_args*);
} mp_indirect_kernel;

/* Any entry may be NULL: the backend then borrows it from the best built-in one, except that
 * convolutions do without `indirect_bf16` and `depthwise_bf16`. The built-in ones have no
 * `epilogue`, `finish_i8` or `gemm_i8`. A plug-in's own stand in for its `sink` and its
 * `gemm_codes`, if it lacks those. Its `finish_i8` is used only with its `gemm_i8`, which is given
 * panels of signed codes with no multipliers, also for a few rows. */
typedef struct mp_backend {
  uint32_t abi_version; /* MP_ABI_VERSION */
  uint32_t size;        /* sizeof(mp_backend) */
  const char* name;
  void (*convert)(const mp_convert_args*);
  void (*transpose)(const mp_transpose_args*);
  void (*epilogue)(const mp_epilogue_args*);
  void (*few_rows)(const mp_few_rows_args*);
  void (*quantize)(const mp_quantize_args*);
  void (*measure)(const mp_measure_args*);
  const mp_gemm_kernel* gemm_f32;  /* fp32 operands */
  const mp_gemm_kernel* gemm_i16;  /* int16 pairs, exact int32 sums */
  const mp_gemm_kernel* gemm_bf16; /* bf16 pairs, fp32 sums; may flush subnormals */
  void (*depthwise)(const mp_depthwise_args*);
  void (*depthwise_gradient)(const mp_depthwise_args*);
  void (*block_cast)(const mp_block_cast_args*);
  void (*update)(const mp_update_args*);
  void (*round_i8)(const mp_round_i8_args*);
  void (*finish_i8)(const mp_finish_i8_args*);
  const mp_int8_kernel* gemm_i8; /* int8 weights and 8-bit codes, exact int32 sums */
  void (*rescale)(const mp_rescale_args*);
  void (*few_rows_scaled)(const mp_few_rows_scaled_args*);
  void (*sink)(const mp_sink_args*);
  /* As the same table's `quantize`, where value (row, k) of `src` and of `dst` is at
   * k * stride + row. `dst` is not `src`, and its lines are padded to a multiple of 32 rows. Line k
   * reads the dither from (16 * phase + 17 * k) % MP_DITHER_PERIOD on. `rows` is at most
   * MP_INTEGER_BLOCK. */
  void (*quantize_transposed)(const mp_quantize_args*);
  const mp_direct_kernel* direct_bf16;
  void (*round_i16)(const mp_round_i16_args*);
  const mp_codes_kernel* gemm_codes; /* packed int8 weights and integer codes, exact sums */
  /* As `block_cast` from float to fp8, where `block_cols` is a multiple of 32. */
  void (*block_encode)(const mp_block_cast_args*);
  void (*round_image)(const mp_round_image_args*);
  void (*pointwise)(const mp_pointwise_args*);
  void (*normalize)(const mp_normalize_args*);
  void (*softmax)(const mp_softmax_args*);
  void (*direct_f32)(const mp_direct_f32_args*);
  void (*correlate)(const mp_correlate_args*);
  void (*normalize_gradient)(const mp_normalize_gradient_args*);
  void (*dropout)(const mp_dropout_args*);
  void (*rotate)(const mp_rotate_args*);
  void (*moments)(const mp_moments_args*);
  void (*multiply_i4)(const mp_multiply_i4_args*);
  void (*few_rows_i4)(const mp_multiply_i4_args*);
  void (*widen_i4)(const mp_widen_i4_args*);
  void (*batch_norm)(const mp_batch_norm_args*);
  const mp_indirect_kernel* indirect_bf16;
  void (*depthwise_bf16)(const mp_indirect_args*);
} mp_backend;

#ifdef _WIN32
#define MP_EXPORT __declspec(dllexport)
#else
#define MP_EXPORT __attribute__((visibility("default")))
#endif

/* The one function that a plug-in exports. The table and all that it points to must last as
 * long as the process. Return NULL on a machine that the kernels cannot run on. */
MP_EXPORT const mp_backend* mp_plugin_backend(void);

#ifdef __cplusplus
}
#endif

#endif /* MIXPREC_KERNELS_H_ */
