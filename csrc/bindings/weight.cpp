#include "bindings/weight.h"

#include "base/arithmetic.h"
#include "base/formats.h"
#include "ops/frozen.h"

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
  Weight weight = read_codes(codes, sizes);
  const Tensor scales(scales_object, "weight_scale");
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
}

}  // namespace mp
