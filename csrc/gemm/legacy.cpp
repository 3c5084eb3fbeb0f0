#include "gemm/legacy.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/scratch.h"

namespace mp {
namespace {

// Its panels are plain rows of int16. The weights are unpacked for each, so they are tall.
constexpr int64_t kLegacyRows = 64;
constexpr int64_t kSumsStride =
    2 * kLegacyRows + 32;  // whole panels, and what `finish_i8` may read

void keep_rows(const mp_pack_codes_args* args) {
  const mp_block& src = args->src;
  auto* to = static_cast<int16_t*>(args->dst);
  for (int64_t row = 0; row < src.rows; ++row) {
    for (int64_t i = row * src.stride; i < row * src.stride + src.depth; ++i) {
      // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are numbers
      const int code = src.type == MP_I8 ? static_cast<const int8_t*>(src.data)[i]
                                         : static_cast<const int16_t*>(src.data)[i];
      *to++ = static_cast<int16_t>(code - args->zero);
    }
  }
}

// `gemm_i8` takes the weights in rows, and the codes in panels of bytes. A value is its low byte
// plus 256 times its high one, which is a second product if any value needs it.
class LegacyProduct {
 public:
  LegacyProduct(const Backend& backend, const mp_multiply_codes_args& args)
      : backend_(backend),
        kernel_(*backend.gemm_i8),
        args_(args),
        rows_(args.sink.rows),
        panels_(ceil_div(rows_, kernel_.lanes)),
        blocks_(ceil_div(args.depth, MP_INT8_BLOCK)) {
    const auto* values = static_cast<const int16_t*>(args.a);
    planes_ = std::all_of(values, values + rows_ * args.depth,
                          [](int16_t value) { return value >= -128 && value <= 127; })
                  ? 1
                  : 2;
    inputs_ = scratch_.take<mp_int8_panels>(planes_ * blocks_);
    for (int64_t i = 0; i < planes_ * blocks_; ++i) inputs_[i] = pack(i / blocks_, i % blocks_);
  }

  void run() {
    auto* const weights = scratch_.take<int8_t>(int64_t{MP_INT8_CHANNELS} * MP_INT8_BLOCK);
    auto* const workspace = scratch_.take<char>(int64_t{MP_INT8_CHANNELS} * MP_INT8_BLOCK);
    constexpr int64_t kArea = MP_INT8_CHANNELS * kSumsStride;
    auto* const sums = scratch_.take_zeroed<int32_t>(2 * kArea);
    for (int64_t col = 0; col < args_.sink.cols; col += MP_INT8_CHANNELS) {
      const int64_t cols = min(MP_INT8_CHANNELS, args_.sink.cols - col);
      for (int64_t block = 0; block < blocks_; ++block) {
        unpack(col, cols, block, weights);
        for (int64_t plane = 0; plane < planes_; ++plane) {
          const mp_multiply_i8_args args{inputs_[plane * blocks_ + block],
                                         weights,
                                         sums + plane * kArea,
                                         cols,
                                         MP_INT8_BLOCK,
                                         kSumsStride,
                                         block > 0 ? 1 : 0,
                                         workspace,
                                         weights,
                                         nullptr,
                                         0,
                                         0};
          kernel_.multiply(&args);
        }
      }
      for (int64_t i = 0; planes_ == 2 && i < kArea; ++i) {
        sums[i] = static_cast<int32_t>(sums[i] + (static_cast<uint32_t>(sums[kArea + i]) << 8));
      }
      finish(sums, col, cols);
    }
  }

 private:
  mp_int8_panels pack(int64_t plane, int64_t block) {
    const int64_t lanes = kernel_.lanes;
    const int64_t depth = min(MP_INT8_BLOCK, args_.depth - block * MP_INT8_BLOCK);
    const int64_t panel_bytes = round_up(depth, 64) * lanes;
    auto* const codes = scratch_.take_zeroed<uint8_t>(panels_ * panel_bytes);
    for (int64_t row = 0; row < rows_; ++row) {
      const int16_t* from =
          static_cast<const int16_t*>(args_.a) + row * args_.depth + block * MP_INT8_BLOCK;
      uint8_t* const to = codes + row / lanes * panel_bytes + row % lanes * 4;
      for (int64_t k = 0; k < depth; ++k) {
        to[k / 4 * 4 * lanes + k % 4] =
            static_cast<uint8_t>(plane == 0 ? from[k] : (from[k] + 128) >> 8);
      }
    }
    const mp_int8_panels input{codes, nullptr, scratch_.take<char>(panels_ * kernel_.note_bytes),
                               rows_, depth,   panel_bytes,
                               0};
    kernel_.prepare(&input);
    return input;
  }

  void unpack(int64_t first, int64_t cols, int64_t block, int8_t* to) const {
    const int64_t words = ceil_div(inputs_[block].depth, 4);
    for (int64_t col = first; col < first + cols; ++col, to += MP_INT8_BLOCK) {
      const uint8_t* from = args_.b + col / MP_PANEL_COLS * args_.b_panel_bytes +
                            block * MP_INT8_BLOCK * MP_PANEL_COLS + col % MP_PANEL_COLS * 4;
      for (int64_t word = 0; word < words; ++word) {
        uint32_t four = 0;
        std::memcpy(&four, from + word * 4 * MP_PANEL_COLS, 4);
        four ^= 0x80808080;
        std::memcpy(to + 4 * word, &four, 4);
      }
    }
  }

  void finish(const int32_t* sums, int64_t col, int64_t cols) const {
    mp_sink_args sink = args_.sink;
    sink.dst = advance(sink.dst, col * size_of(sink.dst_type));
    sink.cols = cols;
    for (const float** vector : {&sink.col_scales, &sink.col_bias, &sink.addend}) {
      if (*vector != nullptr) *vector += col;
    }
    Scratch scratch;
    if (backend_.finish_i8 != nullptr && sink.col_scales != nullptr && sink.row_scales != nullptr &&
        sink.addend == nullptr && sink.row_bias == nullptr) {
      auto* const scales = scratch.take_zeroed<float>(kSumsStride);
      std::copy_n(sink.row_scales, rows_, scales);
      const mp_finish_i8_args args{
          sums,          nullptr, sink.dst, cols,    rows_,           kSumsStride, sink.dst_stride,
          sink.dst_type, 1,       0,        nullptr, sink.col_scales, scales,      sink.col_bias};
      return backend_.finish_i8(&args);
    }
    auto* const values = scratch.take<float>(rows_ * cols);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t n = 0; n < cols; ++n) {
        const int32_t sum = sums[n * kSumsStride + row];
        values[row * cols + n] = static_cast<float>(sum);
        if (sink.dst_type != MP_I32) continue;
        uint32_t total = 0;
        if (sink.addend != nullptr)
          std::memcpy(&total, sink.addend + row * sink.addend_stride + n, 4);
        total += sum;
        std::memcpy(advance(sink.dst, 4 * (row * sink.dst_stride + n)), &total, 4);
      }
    }
    sink.sums = values;
    sink.sums_stride = cols;
    if (sink.dst_type != MP_I32) backend_.sink(&sink);
  }

  const Backend& backend_;
  const mp_int8_kernel& kernel_;
  const mp_multiply_codes_args& args_;
  const int64_t rows_, panels_, blocks_;
  Scratch scratch_;
  int64_t planes_;
  mp_int8_panels* inputs_;
};

}  // namespace

void run_sink(const Backend& backend, const mp_sink_args& args) {
  if (backend.epilogue == nullptr) return backend.sink(&args);
  mp_epilogue_args last{
      args.sums,        args.dst,        args.rows,     args.cols,
      args.sums_stride, args.dst_stride, args.dst_type, {args.scale[0], args.scale[1]},
      args.row_bias,    args.col_bias};
  Scratch scratch;
  if (args.row_scales != nullptr || args.col_scales != nullptr || args.addend != nullptr) {
    mp_sink_args first = args;
    first.dst = scratch.take<float>(args.rows * args.cols);
    first.dst_stride = args.cols;
    first.dst_type = MP_F32;
    first.row_bias = first.col_bias = nullptr;
    backend.sink(&first);
    last.sums = static_cast<const float*>(first.dst);
    last.sums_stride = args.cols;
    last.scale[0] = last.scale[1] = 1.0F;
  }
  backend.epilogue(&last);
}

mp_codes_kernel codes_kernel(const Backend& backend) {
  const mp_int8_kernel* const own = backend.gemm_i8;
  if (own == nullptr) return *backend.gemm_codes;
  return {own->name, kLegacyRows, MP_INT8_CHANNELS, keep_rows, backend.gemm_codes->pack_b,
          nullptr,   own->enter,  own->leave};
}

void multiply_codes(const Backend& backend, const mp_multiply_codes_args& args) {
  if (backend.gemm_i8 == nullptr) return backend.gemm_codes->multiply(&args);
  LegacyProduct(backend, args).run();
}

}  // namespace mp
