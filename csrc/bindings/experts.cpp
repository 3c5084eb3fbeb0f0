// Grouped products. Choices are [tokens, k], and rows are [tokens, width] or [tokens, k, width].
#include "ops/experts.h"

#include <cstring>

#include "base/threads.h"
#include "bindings/linear_kind.h"
#include "bindings/scheme.h"
#include "ops/frozen.h"

namespace mp {
namespace {

class Choices {
 public:
  Choices(py::handle object, int64_t experts)
      : tensor_(object, "indices", Tensor::Kind::kWords), routing(read(experts)) {}

  [[nodiscard]] SlotRows rows(const Tensor& rows, int64_t width) const {
    const bool is_each = rows.dims == 3 && rows.size(1) == tensor_.size(1);
    rows.require((is_each || rows.dims == 2) && rows.size(0) == tensor_.size(0) &&
                     rows.size(-1) == width && !is_fp8(rows.type),
                 "be float rows that match the indices and the weight");
    return {rows.contiguous(), width, is_each ? 1 : tensor_.size(1)};
  }

 private:
  [[nodiscard]] Routing read(int64_t experts) const {
    tensor_.require(tensor_.type == MP_I32 && tensor_.dims == 3 && tensor_.size(1) > 0 &&
                        tensor_.size(2) == 2 && reinterpret_cast<uintptr_t>(tensor_.data) % 8 == 0,
                    "be an int64 matrix, with at least one expert for each token");
    return {static_cast<const int64_t*>(tensor_.contiguous().data), tensor_.count / 2, experts};
  }

  const Tensor tensor_;

 public:
  const Routing routing;
};

// [experts, out, in], where each matrix is contiguous or the transpose of one.
class Stack {
 public:
  Stack(py::handle object, const char* name) : tensor(object, name) {
    const bool is_plain = tensor.is_contiguous();
    tensor.require(tensor.dims == 3 && tensor.count > 0 && !is_fp8(tensor.type) &&
                       tensor.is_dense() &&
                       (is_plain || tensor.size(0) == 1 || tensor.stride(0) == size()),
                   "be a dense stack of float matrices that is not empty");
  }

  [[nodiscard]] Array of(int64_t expert) const {
    return tensor.dense().part(expert * size(), size());
  }
  [[nodiscard]] LinearShape shape(int64_t rows) const {
    return {rows, tensor.size(2), tensor.size(1), !tensor.is_contiguous()};
  }

  const Tensor tensor;

 private:
  [[nodiscard]] int64_t size() const { return tensor.size(1) * tensor.size(2); }
};

void grouped_forward(py::handle input_object, py::handle weight_object, py::handle indices,
                     const Settings::Fields& fields, const Variant& variant, py::handle result,
                     int threads) {
  const Settings settings(fields, py::none());
  const Stack weights(weight_object, "weight");
  const Tensor& weight = weights.tensor;
  const Tensor input(input_object, "input");
  check_variant(variant, settings, weight, input);
  const Choices choices(indices, weight.size(0));
  const SlotRows rows = choices.rows(input, weight.size(2));
  const SlotRows output = choices.rows(Tensor(result, "result"), weight.size(1));
  const LayerNumerics numerics = settings.forward(py::none(), py::none());
  const Context context = make_context(threads, settings.exact);
  const ReleaseGil release(weight.count);
  choices.routing.run(
      context, output, [&](const Context& own, const Expert& each, const Array& out) {
        Scratch scratch;
        const Forward pass{each.gather(rows, scratch), weights.of(each.index), {}, {}, out};
        LinearKind(weights.shape(each.rows), variant).layer().forward(own, numerics, pass);
      });
}

void grouped_backward(py::handle gradient_object, py::handle input_object, py::handle weight_object,
                      py::handle indices, const Settings::Fields& fields, const Variant& variant,
                      py::handle input_gradient, py::handle weight_gradient, int threads) {
  const Settings settings(fields, py::none());
  const Stack weights(weight_object, "weight");
  const Tensor& weight = weights.tensor;
  const Tensor gradient(gradient_object, "the output's gradient");
  check_variant(variant, settings, weight, gradient);
  const Choices choices(indices, weight.size(0));
  const SlotRows slopes = choices.rows(gradient, weight.size(1));
  const SlotRows rows = choices.rows(Tensor(input_object, "input"), weight.size(2));
  const SlotRows of_input =
      input_gradient.is_none()
          ? SlotRows{{nullptr, MP_F32, 0}, 0, 1}
          : choices.rows(Tensor(input_gradient, "the input's gradient"), weight.size(2));
  std::optional<Stack> of_weight;
  if (!weight_gradient.is_none()) {
    const Tensor& tensor = of_weight.emplace(weight_gradient, "the weight's gradient").tensor;
    tensor.require(tensor.is_laid_out_as(weight), "match the weight");
    static_cast<void>(tensor.result());
  }
  const LayerNumerics numerics = settings.backward(std::nullopt);
  const Context context = make_context(threads, settings.exact);
  const ReleaseGil release(weight.count);
  choices.routing.run(
      context, of_input, [&](const Context& own, const Expert& each, const Array& out) {
        Scratch scratch;
        Backward pass{each.gather(slopes, scratch), {}, weights.of(each.index), {}, {}, nullptr};
        if (out.count > 0) pass.input_gradient = out;
        if (of_weight) {
          pass.input = each.gather(rows, scratch);
          pass.weight_gradient = of_weight->of(each.index);
        }
        LinearKind(weights.shape(each.rows), variant).layer().backward(own, numerics, pass);
      });
  parallel_for(of_weight ? weight.size(0) : 0, context.threads, [&](int64_t index) {
    if (!of_weight || choices.routing.expert(index).rows > 0) return;
    const Array idle = of_weight->of(index);
    std::memset(idle.data, 0, idle.count * size_of(idle.type));
  });
}

// The rows of the codes are those of all the experts. With `backward`, `input` is the output's
// gradient.
void grouped_frozen(py::handle input, py::handle codes_object, py::handle scales,
                    const Scheme& scheme, const PlainSizes& sizes, int64_t experts,
                    py::handle indices, bool backward, py::handle result, bool exact, int threads) {
  const Tensor codes(codes_object, "weight", Tensor::Kind::kCodes);
  codes.require(
      codes.is_contiguous() && codes.count > 0 &&
          (sizes.empty() ? codes.dims == 2 : sizes.size() == 2 && codes.size(0) == experts),
      "be a contiguous matrix that is not empty");
  const Weight weight = read_weight(codes, scales, block_of(scheme), sizes);
  codes.require(
      experts > 0 && weight.rows % experts == 0 &&
          (weight.is_int4() || experts == 1 || weight.rows / experts % weight.scales.rows == 0),
      "have whole rows and blocks for each expert");
  const std::optional<Coding> coding = linear_coding(scheme, weight);
  const bool rotates = coding && weight.type == MP_I8 && !exact;
  const int64_t channels = weight.rows / experts;
  const Choices choices(indices, experts);
  const SlotRows rows = choices.rows(Tensor(input, "input"), backward ? channels : weight.cols);
  const SlotRows output = choices.rows(Tensor(result, "result"), backward ? weight.cols : channels);
  const Context context = make_context(threads, exact);
  const ReleaseGil release(codes.count);
  choices.routing.run(
      context, output, [&](const Context& own, const Expert& each, const Array& out) {
        Scratch scratch;
        const Array values = each.gather(rows, scratch);
        const Weight part = weight.share(each.index, experts);
        backward
            ? frozen_linear_gradient(own, values, each.rows, part, rotates, {out.data, out.type})
            : frozen_linear(own, {values, each.rows, coding}, part, {out.data, out.type});
      });
}

}  // namespace

void bind_experts(py::module_& module) {
  module.def("grouped_forward", &grouped_forward);
  module.def("grouped_backward", &grouped_backward);
  module.def("grouped_frozen", &grouped_frozen);
}

}  // namespace mp
