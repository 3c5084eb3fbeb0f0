// Builds a backend's constant table.
#pragma once

#include "kernels/common/batch_norm.h"
#include "kernels/common/block_cast.h"
#include "kernels/common/block_integer.h"
#include "kernels/common/convert.h"
#include "kernels/common/correlate.h"
#include "kernels/common/depthwise.h"
#include "kernels/common/dropout.h"
#include "kernels/common/gemv.h"
#include "kernels/common/indirect.h"
#include "kernels/common/int4.h"
#include "kernels/common/microkernel.h"
#include "kernels/common/moments.h"
#include "kernels/common/normalize.h"
#include "kernels/common/pointwise.h"
#include "kernels/common/rescale.h"
#include "kernels/common/rotate.h"
#include "kernels/common/round_i16.h"
#include "kernels/common/round_i8.h"
#include "kernels/common/round_image.h"
#include "kernels/common/sink.h"
#include "kernels/common/softmax.h"
#include "kernels/common/update.h"
#include "kernels/tables.h"

namespace mp {
namespace {

// Every shared body, compiled for the including file's instruction set.
constexpr mp_backend full_table(const char* name, const mp_gemm_kernel* gemm_f32,
                                const mp_gemm_kernel* gemm_i16, const mp_codes_kernel* gemm_codes,
                                decltype(mp_backend::direct_f32) direct_f32 = nullptr) {
  mp_backend table = empty_table(name);
  table.convert = convert;
  table.transpose = transpose;
  table.sink = sink;
  table.few_rows = gemv;
  table.few_rows_scaled = gemv_scaled;
  table.rescale = rescale;
  table.quantize = quantize;
  table.quantize_transposed = quantize_transposed;
  table.measure = measure;
  table.depthwise = depthwise;
  table.depthwise_gradient = depthwise_gradient;
  table.block_cast = block_cast;
  table.block_encode = block_cast;
  table.update = update;
  table.gemm_f32 = gemm_f32;
  table.direct_f32 = direct_f32;
  table.gemm_i16 = gemm_i16;
  table.round_i8 = round_i8;
  table.round_i16 = round_i16;
  table.round_image = round_image;
  table.gemm_codes = gemm_codes;
  table.pointwise = pointwise;
  table.normalize = normalize;
  table.softmax = softmax;
  table.correlate = correlate;
  table.normalize_gradient = normalize_gradient;
  table.dropout = dropout;
  table.rotate = rotate;
  table.moments = moments;
  table.few_rows_i4 = multiply_i4<FloatPiece>;
  table.widen_i4 = widen_i4;
  table.batch_norm = batch_norm;
  table.depthwise_bf16 = depthwise_bf16;
  return table;
}

}  // namespace
}  // namespace mp
