// Many plug-ins in one library. A copy named ENTRY.FAULT.so provides that one entry, with that
// fault or with "none". A copy named table.FAULT.so has a fault in the table itself.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <type_traits>

#include "backends/entries.h"
#include "base/arithmetic.h"
#include "base/formats.h"
#include "kernels/tables.h"
#include "variants.h"

std::string fault;

namespace {

std::string name;

void convert(const mp_convert_args* given) {
  mp_convert_args args = *given;
  if (fault == "forgets_amax" && args.dst != nullptr) args.amax = nullptr;
  if (fault == "ignores_multiplier") args.multiplier = 1.0F;
  if (fault == "skips_rounding" && args.dst_type == MP_F32) args.format = MP_F32;
  mp_backend_portable.convert(&args);
  if (args.dst == nullptr) return;
  auto* bytes = static_cast<uint8_t*>(args.dst);
  if (fault == "overflows_to_nan" && args.dst_type == MP_E4M3) {
    std::replace(bytes, bytes + args.cols, 0x7E, 0x7F);
  }
  if (fault == "writes_between_rows" && args.rows > 1) {
    bytes[args.cols * mp::size_of(args.dst_type)] = 0;
  }
}

void transpose(const mp_transpose_args* given) {
  mp_transpose_args args = *given;
  if (fault == "drops_odd_row" && args.rows % 2 == 1) --args.rows;
  if (fault == "reads_past_end") {
    const int64_t end = ((args.rows - 1) * args.src_stride + args.cols) * args.element_bytes;
    [[maybe_unused]] const char byte = static_cast<const volatile char*>(args.src)[end];
  }
  if (fault == "exits") _exit(0);
  mp_backend_portable.transpose(&args);
}

void epilogue(const mp_epilogue_args* given) {
  mp_epilogue_args args = *given;
  if (fault == "ignores_row_bias") args.row_bias = nullptr;
  if (fault == "merges_scales") {
    args.scale[1] *= args.scale[0];
    args.scale[0] = 1.0F;
  }
  if (fault == "fails_at_50_columns" && args.cols == 50) --args.cols;
  if (fault == "fails_when_wide" && args.cols > 67) args.col_bias = nullptr;
  const mp_sink_args same{args.sums,
                          args.dst,
                          args.rows,
                          args.cols,
                          args.sums_stride,
                          args.dst_stride,
                          0,
                          args.dst_type,
                          {args.scale[0], args.scale[1]},
                          nullptr,
                          nullptr,
                          nullptr,
                          args.row_bias,
                          args.col_bias};
  mp_backend_portable.sink(&same);
}

void sink(const mp_sink_args* given) {
  mp_sink_args args = *given;
  if (fault == "ignores_addend") args.addend = nullptr;
  if (fault == "ignores_col_scales") args.col_scales = nullptr;
  if (fault == "ignores_row_scales") args.row_scales = nullptr;
  if (fault == "ignores_row_bias") args.row_bias = nullptr;
  mp_backend_portable.sink(&args);
}

void depthwise(const mp_depthwise_args* given) {
  mp_depthwise_args args = *given;
  if (fault == "assumes_stride_1") args.input_col_stride /= 2;
  mp_backend_portable.depthwise(&args);
}

void depthwise_gradient(const mp_depthwise_args* given) {
  mp_depthwise_args args = *given;
  if (fault == "stops_at_9_taps") args.taps = mp::min(args.taps, 9);
  mp_backend_portable.depthwise_gradient(&args);
}

void block_cast(const mp_block_cast_args* given) {
  mp_block_cast_args args = *given;
  if (fault == "ignores_power_of_two") args.power_of_two = 0;
  if (fault == "merges_blocks" && args.block_cols > 1) args.block_cols *= 2;
  mp_backend_portable.block_cast(&args);
}

void block_encode(const mp_block_cast_args* given) {
  mp_block_cast_args args = *given;
  if (fault == "ignores_power_of_two") args.power_of_two = 0;
  if (fault == "merges_blocks") args.block_cols *= 2;
  mp_backend_portable.block_encode(&args);
}

void update(const mp_update_args* given) {
  mp_update_args args = *given;
  if (fault == "ignores_nesterov") args.nesterov = 0;
  if (fault == "ignores_peak") args.peak = nullptr;
  if (fault == "ignores_noise") args.noise = 0;
  if (fault == "drops_low_bits" && args.low != nullptr) std::fill_n(args.low, args.count, 0);
  mp_backend_portable.update(&args);
}

void few_rows(const mp_few_rows_args* given) {
  mp_few_rows_args args = *given;
  if (fault == "overwrites") std::fill_n(args.sums, args.w.rows, 0.0F);
  if (fault == "spoils_padding" && args.w.rows % 32 != 0) args.sums[args.w.rows] = 0.0F;
  if (fault == "confuses_fp8" && args.w.type == MP_E5M2) args.w.type = MP_E4M3;
  mp_backend_portable.few_rows(&args);
}

void few_rows_scaled(const mp_few_rows_scaled_args* given) {
  mp_few_rows_scaled_args args = *given;
  if (fault == "ignores_first_row") args.first_row = 0;
  if (fault == "ignores_first_k") args.first_k = 0;
  if (fault == "overwrites") std::fill_n(args.product.sums, args.product.w.rows, 0.0F);
  mp_backend_portable.few_rows_scaled(&args);
}

void rescale(const mp_rescale_args* given) {
  mp_rescale_args args = *given;
  if (fault == "takes_one_scale" && args.row_scales != nullptr) args.col_scales = nullptr;
  if (fault == "confuses_int8" && args.src_type == MP_I8) args.src_type = MP_E4M3;
  mp_backend_portable.rescale(&args);
}

template <bool Transposed>
void quantize(const mp_quantize_args* given) {
  static const float kNoDither[MP_DITHER_PERIOD + MP_INTEGER_BLOCK] = {};
  float lost[MP_INTEGER_BLOCK] = {};
  mp_quantize_args args = *given;
  if (fault == "ignores_dither") args.dither = kNoDither;
  if (fault == "ignores_phase") args.phase = 0;
  if (fault == "forgets_residual") args.k_residual = lost;
  (Transposed ? mp_backend_portable.quantize_transposed : mp_backend_portable.quantize)(&args);
  for (int64_t row = 0; fault == "hides_extremes" && row < args.rows; ++row) {
    if (args.step[row] == 0.0F) args.energy[row] = 0.0F;
  }
}

void measure(const mp_measure_args* given) {
  mp_measure_args args = *given;
  if (fault == "counts_padding") args.cols = (args.cols + 15) / 16 * 16;
  if (fault == "overwrites") args.row_energy[0] = 0.0F;
  mp_backend_portable.measure(&args);
}

// Scalar kernels for float, int16_t and uint16_t (bf16), with tiles of a size that no vector has.
constexpr int64_t kMr = 5;
constexpr int64_t kNr = 7;
thread_local bool entered = false;

template <class T, int64_t Width>
void pack(const mp_pack_args* args) {
  if (!entered) return;
  const mp_block& src = args->src;
  const bool transposed = src.transposed != 0;
  const bool mirrors = transposed && fault == "mirrors_transposed";
  for (int64_t row = 0; row < (src.rows + Width - 1) / Width * Width; ++row) {
    T* panel = reinterpret_cast<T*>(mp::advance(args->dst, row / Width * args->panel_bytes));
    for (int64_t k = 0; k < src.depth; ++k) {
      const int64_t from = mirrors ? src.rows - 1 - row : row;
      const int64_t index = transposed ? k * src.stride + from : from * src.stride + k;
      const T value = row < src.rows ? static_cast<const T*>(src.data)[index] : T{};
      panel[k * Width + row % Width] = value;
      if constexpr (std::is_same_v<T, uint16_t>) {
        const uint16_t magnitude = value & 0x7FFF;
        const uint16_t least = fault == "overlooks_subnormals" ? 0x80 : 1;
        if (args->smallest != nullptr && magnitude >= least) {
          *args->smallest = std::min(*args->smallest, magnitude);
        }
      }
    }
  }
}

float from_bits(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

float dot(const float* a, const float* b, int64_t depth) {
  const uint32_t mask = fault == "keeps_16_bits" ? 0xFFFF0000 : 0xFFFFFFFF;
  float sum = 0.0F;
  for (int64_t k = 0; k < depth; ++k) {
    uint32_t bits;
    std::memcpy(&bits, a + k * kMr, sizeof(bits));
    sum += from_bits(bits & mask) * b[k * kNr];
  }
  return sum;
}

float dot(const int16_t* a, const int16_t* b, int64_t depth) {
  int32_t sum = 0;
  float rounded = 0.0F;
  for (int64_t k = 0; k < depth; ++k) {
    sum += a[k * kMr] * b[k * kNr];
    rounded += static_cast<float>(a[k * kMr] * b[k * kNr]);
  }
  return fault == "sums_in_fp32" ? rounded : static_cast<float>(sum);
}

float dot(const uint16_t* a, const uint16_t* b, int64_t depth) {
  float sum = 0.0F;
  for (int64_t k = 0; k < depth; ++k) {
    sum += from_bits(uint32_t{a[k * kMr]} << 16) * from_bits(uint32_t{b[k * kNr]} << 16);
  }
  return fault == "hides_nan" && sum != sum ? 0.0F : sum;
}

template <class T>
void multiply(const mp_multiply_args* args) {
  if (!entered) return;
  const int64_t depth = fault == "drops_odd_k" ? args->depth / 2 * 2 : args->depth;
  const bool accumulates = args->accumulate != 0 && fault != "never_accumulates";
  for (int64_t col = 0; col < args->cols; ++col) {
    const T* b = reinterpret_cast<const T*>(mp::advance(args->b, col / kNr * args->b_panel_bytes));
    for (int64_t row = 0; row < args->rows; ++row) {
      float sum = dot(static_cast<const T*>(args->a) + row, b + col % kNr, depth);
      if constexpr (std::is_same_v<T, int16_t>) {
        sum *= args->a_scale[row] * args->b_scale[fault == "repeats_b_scales" ? col % kNr : col];
      }
      float& c = args->c[row * args->c_stride + col];
      c = accumulates ? c + sum : sum;
    }
  }
}

void scan(const mp_block* src, uint16_t* smallest) {
  uint16_t panel[kMr * 96];
  for (int64_t row = 0; row < src->rows; row += kMr) {
    const mp_pack_args args{{mp::advance(src->data, 2 * row * src->stride),
                             mp::min(kMr, src->rows - row), src->depth, src->stride, MP_BF16, 0},
                            panel,
                            0,
                            fault == "scans_nothing" ? nullptr : smallest};
    pack<uint16_t, kMr>(&args);
  }
}

void multiply_directly(const mp_direct_args* args) {
  mp_multiply_args product = args->product;
  uint16_t panel[kMr * 96];
  if (args->a_stride != 0) {
    const int64_t stride = fault == "assumes_dense_rows" ? product.depth : args->a_stride;
    const mp_pack_args packing{
        {product.a, kMr, product.depth, stride, MP_BF16, 0}, panel, 0, nullptr};
    pack<uint16_t, kMr>(&packing);
    product.a = panel;
  }
  multiply<uint16_t>(&product);
  if (args->sink == nullptr || fault == "ignores_sink") return;
  mp_sink_args finish = *args->sink;
  finish.sums = product.c;
  finish.sums_stride = product.c_stride;
  finish.rows = product.rows;
  finish.cols = product.cols;
  mp_backend_portable.sink(&finish);
}

template <class T>
mp_gemm_kernel kernel(const char* kernel_name) {
  return {kernel_name,
          kMr,
          kNr,
          96,
          pack<T, kMr>,
          pack<T, kNr>,
          multiply<T>,
          [](void*) { entered = true; },
          [](void*) { entered = false; }};
}

void direct_f32(const mp_direct_f32_args* given) {
  const mp_multiply_args& args = given->product;
  const bool transposed = given->a_transposed != 0;
  const int64_t dense = transposed ? args.rows : args.depth;
  const int64_t stride = fault == "assumes_dense_rows" ? dense : given->a_stride;
  const auto* a = static_cast<const float*>(args.a);
  for (int64_t row = 0; row < args.rows; ++row) {
    for (int64_t col = 0; col < args.cols; ++col) {
      const auto* b =
          static_cast<const float*>(args.b) + col / kNr * args.b_panel_bytes / 4 + col % kNr;
      float& sum = args.c[row * args.c_stride + col];
      if (args.accumulate == 0 || fault == "never_accumulates") sum = 0.0F;
      for (int64_t k = 0; k < args.depth; ++k) {
        sum += a[transposed ? k * stride + row : row * stride + k] * b[k * kNr];
      }
    }
  }
}

void correlate(const mp_correlate_args* given) {
  mp_correlate_args args = *given;
  if (fault == "assumes_dense_sums") args.sums_stride = args.positions;
  if (fault == "drops_odd_k") args.weights.depth &= ~1;
  mp_backend_portable.correlate(&args);
}

void spoil_table(mp_backend& table, mp_gemm_kernel& gemm) {
  if (fault == "version") table.abi_version = MP_ABI_VERSION + 1;
  if (fault == "no_size") table.size = 0;
  if (fault == "older") table.size = offsetof(mp_backend, gemm_i16);
  if (fault == "released") table.size = offsetof(mp_backend, sink);
  if (fault == "newer") table.size += sizeof(void*);
  if (fault == "no_name") table.name = nullptr;
  if (fault == "odd_name") table.name = "two words\xFF";
  if (fault == "taken_name") table.name = "portable";
  if (fault == "no_kernel_name") gemm.name = nullptr;
  if (fault == "mr") gemm.mr = 0;
  if (fault == "nr") gemm.nr = 65;
  if (fault == "depth_block") gemm.depth_block = 100;
  if (fault == "pack_a") gemm.pack_a = nullptr;
  if (fault == "pack_b") gemm.pack_b = nullptr;
  if (fault == "multiply") gemm.multiply = nullptr;
}

}  // namespace

const mp_backend* mp_plugin_backend() {
  Dl_info library{};
  dladdr(&name, &library);
  name = std::strrchr(library.dli_fname, '/') + 1;
  name.erase(name.rfind('.'));
  const std::string entry = name.substr(0, name.find('.'));
  fault = name.substr(entry.size() + 1);

  static mp_gemm_kernel gemms[] = {kernel<float>("gemm_f32_scalar"),
                                   kernel<int16_t>("gemm_i16_scalar"),
                                   kernel<uint16_t>("gemm_bf16_scalar")};
  static mp_backend tables[2];  // the second is what a newer table has beyond ours
  mp_backend& table = tables[0];
  table = mp::empty_table(name.c_str());
  table.convert = convert;
  table.transpose = transpose;
  table.epilogue = epilogue;
  table.few_rows = few_rows;
  table.few_rows_scaled = few_rows_scaled;
  table.rescale = rescale;
  table.sink = sink;
  table.block_encode = block_encode;
  table.quantize = quantize<false>;
  table.quantize_transposed = quantize<true>;
  static const mp_direct_kernel kDirect = {scan, multiply_directly};
  table.direct_bf16 = &kDirect;
  table.direct_f32 = direct_f32;
  table.correlate = correlate;
  table.measure = measure;
  table.depthwise = depthwise;
  table.depthwise_gradient = depthwise_gradient;
  table.block_cast = block_cast;
  table.update = update;
  table.gemm_f32 = &gemms[0];
  table.gemm_i16 = &gemms[1];
  table.gemm_bf16 = &gemms[2];
  add_int8_entries(table);
  add_int4_entries(table);
  add_fused_entries(table);
  add_indirect_entries(table);
  add_legacy_int8_entries(table);
  if (entry == "table") {
    spoil_table(table, gemms[0]);
  } else {
    mp::for_each_entry([&](mp::Entry, const char* other, auto member) {
      if (entry != other) table.*member = nullptr;
    });
    // These need another entry beside them, which has no fault.
    if (entry == "quantize_transposed" && fault != "alone")
      table.quantize = mp_backend_portable.quantize;
    if (entry == "direct_bf16" && fault != "alone") table.gemm_bf16 = &gemms[2];
    if (entry == "direct_f32" && fault != "alone") table.gemm_f32 = &gemms[0];
  }
  return fault == "declines" ? nullptr : &table;
}
