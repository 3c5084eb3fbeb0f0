#include "bindings/conv_shape.h"

namespace mp {
namespace {

constexpr int64_t kMaxStep = int64_t{1} << 30;

void require_layout(const Tensor& tensor, int dims, bool channels_last) {
  tensor.require(tensor.dims == dims, "have as many dimensions as the weight");
  tensor.require(tensor.view().is_dense(channels_last),
                 "be dense in the convolution's memory format");
}

}  // namespace

ConvShape shape_of(const Tensor& input, const Tensor& weight, const Tensor& output,
                   const ConvOptions& options, bool weight_is_channels_last) {
  const auto& [stride, padding, dilation, groups, channels_last] = options;
  const size_t axes = stride.size();
  weight.require(axes >= 1 && axes <= 3 && padding.size() == axes && dilation.size() == axes,
                 "have 1 to 3 axes, each with a stride, a padding and a dilation");
  for (const Tensor* tensor : {&input, &weight, &output}) {
    require_layout(*tensor, static_cast<int>(axes) + 2,
                   channels_last || (tensor == &weight && weight_is_channels_last));
  }
  weight.require(groups >= 1 && groups <= kMaxStep && weight.size(0) % groups == 0 &&
                     weight.size(0) == output.size(1) && weight.size(1) * groups == input.size(1) &&
                     input.size(0) == output.size(0),
                 "match the images");
  ConvShape shape{input.size(0), input.size(1), output.size(1), groups, {}, channels_last};
  const auto within = [](int64_t value, int64_t least) {
    return value >= least && value <= kMaxStep;
  };
  for (size_t i = 0; i < axes; ++i) {
    const int dim = static_cast<int>(i) + 2;
    weight.require(within(stride[i], 1) && within(padding[i], 0) && within(dilation[i], 1) &&
                       within(weight.size(dim), 1),
                   "have a size, stride, padding and dilation of at most 2^30");
    shape.axes[3 - axes + i] = {input.size(dim), output.size(dim), weight.size(dim),
                                stride[i],       padding[i],       dilation[i]};
  }
  return shape;
}

}  // namespace mp
