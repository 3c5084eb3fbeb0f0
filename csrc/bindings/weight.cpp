#include "bindings/weight.h"

#include "base/arithmetic.h"
#include "base/formats.h"
#include "gemm/int4.h"
#include "ops/frozen.h"
#include "ops/round_int4.h"

namespace mp {
namespace {

int64_t row_length(const Tensor& tensor) {
  int64_t count = 1;
  for (int dim = 1; dim < tensor.dims; ++dim) count *= tensor.size(dim);
  return count;
}

// Its rows must be contiguous, and a convolution's have their channels last.
void pack_codes(py::handle plain_object, py::handle packed_object, int threads) {
  const Tensor plain(plain_object, "weight", Tensor::Kind::kCodes);
  const Tensor packed(packed_object, "packed weight", Tensor::Kind::kCodes);
  plain.require(plain.type == MP_I8 && plain.is_contiguous(), "be contiguous int8");
  const int64_t groups = read_codes(packed, {plain.size(0), row_length(plain)}).packed_groups;
  const Weight weight = read_codes(plain, {});
  const Context context = make_context(threads);
  const ReleaseGil release(plain.count);
  pack_weight(context, weight, groups, packed.data);
}

void unpack_codes(py::handle packed_object, py::handle plain_object, int threads) {
  const Tensor plain(plain_object, "weight", Tensor::Kind::kCodes);
  const Tensor packed(packed_object, "packed weight", Tensor::Kind::kCodes);
  plain.require(plain.type == MP_I8 && plain.is_contiguous(), "be contiguous int8");
  const Weight weight = read_codes(packed, {plain.size(0), row_length(plain)});
  const Context context = make_context(threads);
  const ReleaseGil release(plain.count);
  unpack_weight(context, weight, plain.data);
}

void round_to_int8(py::handle weight_object, py::handle codes_object, py::handle scales,
                   int threads) {
  const Tensor weight(weight_object, "weight");
  const Tensor codes(codes_object, "weight", Tensor::Kind::kCodes);
  codes.require(codes.type == MP_I8 && codes.count > 0 && codes.is_contiguous(),
                "be contiguous int8, and not empty");
  const Weight result = read_weight(codes, scales, {}, {});
  weight.require(!is_fp8(weight.type) && weight.count == codes.count,
                 "be a float tensor of the codes' size");
  const Array values = weight.contiguous();
  const Context context = make_context(threads);
  const ReleaseGil release(weight.count);
  round_weights(context, values, result.rows, static_cast<int8_t*>(codes.data),
                const_cast<float*>(result.scales.data));
}

// `codes` and `zeros` are int8 views of bytes.
void round_to_4_bits(py::handle weight_object, py::handle importance_object, int64_t group_depth,
                     py::handle codes_object, py::handle scales_object, py::handle zeros_object,
                     py::handle errors_object, int threads) {
  const Tensor weight(weight_object, "weight");
  weight.require(weight.dims == 2 && weight.count > 0 && !is_fp8(weight.type) && group_depth > 0 &&
                     group_depth <= MP_INT8_DEPTH,
                 "be a float matrix that is not empty, in groups that the kernels support");
  const int64_t rows = weight.size(0);
  const int64_t depth = weight.size(1);
  const auto array = [](py::handle object, const char* name, mp_dtype type, int64_t count) {
    const Tensor tensor(object, name, type == MP_I8 ? Tensor::Kind::kCodes : Tensor::Kind::kFloat);
    tensor.require(tensor.type == type && tensor.count == count, "match the weight");
    return tensor.contiguous().data;
  };
  const int64_t groups = rows * ceil_div(depth, group_depth);
  const Int4Rows out{static_cast<uint8_t*>(array(codes_object, "codes", MP_I8, weight.count)),
                     static_cast<float*>(array(scales_object, "scales", MP_F32, groups)),
                     static_cast<uint8_t*>(array(zeros_object, "zeros", MP_I8, groups)),
                     static_cast<float*>(array(errors_object, "errors", MP_F32, 2 * rows))};
  const auto* const importance = static_cast<const float*>(
      importance_object.is_none() ? nullptr
                                  : array(importance_object, "importance", MP_F32, depth));
  const Array values = weight.contiguous();
  const Context context = make_context(threads);
  const ReleaseGil release(weight.count);
  round_to_int4(context, values, depth, group_depth, importance, out);
}

void decode_4_bits(py::handle codes, py::handle scales, int64_t group_depth,
                   py::handle result_object, int threads) {
  const Tensor result(result_object, "result");
  result.require(result.dims == 2 && result.type == MP_F32, "be a float32 matrix");
  const Weight weight = read_weight(Tensor(codes, "weight", Tensor::Kind::kCodes), scales,
                                    {1, group_depth}, {result.size(0), result.size(1)});
  auto* const to = static_cast<float*>(result.contiguous().data);
  const Context context = make_context(threads);
  const ReleaseGil release(result.count);
  for (int64_t index = 0; index < weight.packed_groups; ++index) {
    const Weight part = weight.share(index, weight.packed_groups);
    decode_int4(context, part.int4, part.rows, to + index * part.rows * part.cols);
  }
}

}  // namespace

Weight read_codes(const Tensor& codes, const PlainSizes& sizes) {
  if (sizes.empty()) return {codes.data, codes.type, codes.size(0), row_length(codes), {}};
  const Tensor plain(sizes, false, "weight");
  const Weight weight{codes.data, MP_I8, plain.size(0), row_length(plain), {}, codes.size(0)};
  codes.require(codes.type == MP_I8 && codes.dims == 5 && codes.is_contiguous() &&
                    codes.count > 0 && plain.count > 0 && weight.rows % weight.packed_groups == 0 &&
                    codes.count == packed_bytes(weight.packed_groups, weight.rows, weight.cols),
                "be contiguous int8 panels of the given shape");
  return weight;
}

Weight read_weight(const Tensor& codes, py::handle scales_object, const BlockSides& block,
                   const PlainSizes& sizes) {
  const Tensor scales(scales_object, "weight_scale");
  // Only 4-bit codes are both packed and scaled in blocks.
  if (block.first != 0 && !sizes.empty()) {
    codes.require(sizes.size() == 2 && block.first == 1, "be a matrix, with groups along its rows");
    Weight weight{codes.contiguous().data, codes.type, sizes[0], sizes[1], {}, codes.size(0)};
    weight.set_int4(codes.count, scales.contiguous().data, scales.type, scales.count, block.second);
    return weight;
  }
  Weight weight = read_codes(codes, sizes);
  scales.require(scales.type == MP_F32, "be float32");
  const auto* data = static_cast<const float*>(scales.contiguous().data);
  const auto [block_rows, block_cols] = block;
  if (block_rows == 0 && block_cols == 0) {
    scales.require(scales.count == weight.set_scales(data, 0, 0),
                   "hold one value for each index of the weight's dimension 0");
    return weight;
  }
  codes.require(
      codes.dims == 2 && block_rows > 0 && block_cols > 0,
      "be a matrix, with blocks whose sides are positive, to have a scale for each block");
  weight.set_scales(data, block_rows, block_cols);
  const BlockScales& blocks = weight.scales;
  scales.require(scales.dims == 2 && scales.size(0) == ceil_div(weight.rows, blocks.rows) &&
                     scales.size(1) == blocks.stride,
                 "hold one value for each block of the weight");
  return weight;
}

Weight read_matrix(py::handle codes_object, py::handle scales, const BlockSides& block,
                   const PlainSizes& sizes) {
  const Tensor codes(codes_object, "weight", Tensor::Kind::kCodes);
  codes.require(codes.is_contiguous() &&
                    (sizes.empty() ? codes.dims == 2 : sizes.size() == 2 && codes.size(0) == 1),
                "be a contiguous matrix");
  return read_weight(codes, scales, block, sizes);
}

Weight CheckedWeight::get(py::handle codes, py::handle scales, const BlockSides& block,
                          const PlainSizes& sizes) {
  if (codes_.vouches_for(codes) && scales_.vouches_for(scales) && block == block_ &&
      sizes == sizes_)
    return weight_;
  CheckedWeight fresh;
  fresh.weight_ = read_matrix(codes, scales, block, sizes);
  fresh.codes_ = Witness(codes);
  fresh.scales_ = Witness(scales);
  fresh.block_ = block;
  fresh.sizes_ = sizes;
  std::swap(*this, fresh);
  return weight_;
}

void bind_weight(py::module_& module) {
  py::class_<CheckedWeight>(module, "CheckedWeight").def(py::init<>());
  module.def("pack_codes", &pack_codes);
  module.def("unpack_codes", &unpack_codes);
  module.def("round_to_int8", &round_to_int8);
  module.def("round_to_int4", &round_to_4_bits);
  module.def("decode_int4", &decode_4_bits);
}

}  // namespace mp
