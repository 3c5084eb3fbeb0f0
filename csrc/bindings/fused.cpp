// The operators between the products of a training step.
#include "bindings/call.h"
#include "bindings/terms.h"
#include "ops/batch_norm.h"
#include "ops/dropout.h"
#include "ops/loss.h"
#include "ops/norm.h"

namespace mp {
namespace {

Array floats_of(py::handle object, const char* name, int64_t count) {
  const Tensor tensor(object, name);
  tensor.require(tensor.count == count && !is_fp8(tensor.type),
                 "be float, and match the other tensors");
  return tensor.contiguous();
}

std::optional<Array> optional_floats(py::handle object, const char* name, int64_t count) {
  return object.is_none() ? std::nullopt : std::optional(floats_of(object, name, count));
}

float* fp32_of(py::handle object, const char* name, int64_t count) {
  const Array values = floats_of(object, name, count);
  expect(values.type == MP_F32, "statistics must be float32");
  return static_cast<float*>(values.data);
}

void evaluate(const TermFields& fields, const std::vector<py::object>& objects,
              py::handle result_object, int threads) {
  const std::vector<Term> terms = terms_of(fields);
  check_terms(terms, objects.size(), false);
  std::array<View, kMaxOperands> views;
  Pointwise::Operands operands{};
  for (size_t i = 0; i < objects.size(); ++i) {
    views[i] = Tensor(objects[i], "an operand").view();
    operands[i] = &views[i];
  }
  const View result = Tensor(result_object, "result").view();
  const Pointwise formula(terms, operands, result);
  const Context context = make_context(threads);
  const ReleaseGil release(result.count());
  formula.run(context);
}

void dropout(py::handle input_object, py::handle residual, py::handle result, double probability,
             uint64_t seed, int threads) {
  const Tensor tensor(input_object, "input");
  const int64_t count = tensor.count;
  const int64_t length = tensor.size(-1);
  const Array input = floats_of(input_object, "input", count);
  const std::optional<Array> addend = optional_floats(residual, "residual", count);
  const Array out = floats_of(result, "result", count);
  const Context context = make_context(threads);
  const ReleaseGil release(count);
  drop(context, Dropout(probability, seed), length, input, addend, out);
}

Norm norm_of(py::handle normalized, py::handle factors, py::handle weight, bool centres) {
  const Tensor kept(normalized, "the normalized rows");
  kept.require(kept.dims == 2 && kept.count > 0, "be a matrix that is not empty");
  return {kept.size(0),      kept.size(1),
          centres,           optional_floats(weight, "weight", kept.size(1)),
          kept.contiguous(), fp32_of(factors, "factors", kept.size(0))};
}

void norm_forward(py::handle normalized, py::handle factors, py::handle weight, bool centres,
                  py::handle input, py::handle bias, float epsilon, py::handle result,
                  int threads) {
  const Norm norm = norm_of(normalized, factors, weight, centres);
  const Array from = floats_of(input, "input", norm.normalized.count);
  const std::optional<Array> shift = optional_floats(bias, "bias", norm.cols);
  const Array to = floats_of(result, "result", from.count);
  const Context context = make_context(threads);
  const ReleaseGil release(from.count);
  norm.forward(context, from, shift, epsilon, to);
}

void norm_backward(py::handle normalized, py::handle factors, py::handle weight, bool centres,
                   py::handle gradient, py::handle input_gradient, py::handle totals, int threads) {
  const Norm norm = norm_of(normalized, factors, weight, centres);
  const Array from = floats_of(gradient, "the output's gradient", norm.normalized.count);
  const Array to = floats_of(input_gradient, "the input's gradient", from.count);
  float* const sums = fp32_of(totals, "totals", 2 * norm.cols);
  const Context context = make_context(threads);
  const ReleaseGil release(from.count);
  norm.backward(context, from, to, sums);
}

BatchPass batch_pass_of(py::handle input_object, py::handle other, py::handle gate,
                        py::handle result) {
  const Tensor input(input_object, "input");
  input.require(input.dims == 3 && input.count > 0, "have three dimensions, and not be empty");
  return {{input.size(0), input.size(1), input.size(2)},
          floats_of(input_object, "input", input.count),
          optional_floats(other, "the other operand", input.count),
          optional_floats(gate, "gate", input.count),
          optional_floats(result, "result", input.count)};
}

void sum_batch(py::handle input, py::handle other, py::handle gate, py::handle result,
               py::handle centres_object, py::handle sums_object, int threads) {
  const BatchPass pass = batch_pass_of(input, other, gate, result);
  const float* const centres = fp32_of(centres_object, "centres", pass.layout.channels);
  float* const sums = fp32_of(sums_object, "sums", 2 * pass.layout.channels);
  const Context context = make_context(threads);
  const ReleaseGil release(pass.input.count);
  pass.sum(context, centres, sums);
}

void scale_batch(py::handle input, py::handle other, py::handle gate, py::handle result,
                 py::handle vectors_object, bool has_relu, int threads) {
  const BatchPass pass = batch_pass_of(input, other, gate, result);
  expect(pass.result.has_value(), "scaling a batch needs a result");
  const float* const vectors = fp32_of(vectors_object, "vectors", 4 * pass.layout.channels);
  const Context context = make_context(threads);
  const ReleaseGil release(pass.input.count);
  pass.scale(context, vectors, has_relu);
}

void cross_entropy(py::handle logits_object, py::handle labels_object, int64_t ignored,
                   float smoothing, py::handle losses_object, py::handle weights_object,
                   py::handle gradient_object, int threads) {
  const Tensor logits(logits_object, "logits");
  logits.require(logits.dims == 2 && logits.size(1) > 0 && !is_fp8(logits.type),
                 "be float rows of at least one class");
  const int64_t rows = logits.size(0);
  const Tensor labels(labels_object, "labels", Tensor::Kind::kWords);
  labels.require(labels.type == MP_I32 && labels.dims == 2 && labels.size(0) == rows &&
                     labels.size(1) == 2 && reinterpret_cast<uintptr_t>(labels.data) % 8 == 0,
                 "be one int64 for each row");
  const CrossEntropy loss{logits.contiguous(),
                          static_cast<const int64_t*>(labels.contiguous().data),
                          rows,
                          logits.size(1),
                          ignored,
                          smoothing};
  float* const losses = fp32_of(losses_object, "losses", rows);
  const float* const weights =
      weights_object.is_none() ? nullptr : fp32_of(weights_object, "weights", rows);
  const std::optional<Array> gradient =
      optional_floats(gradient_object, "the gradient", logits.count);
  const Context context = make_context(threads);
  const ReleaseGil release(logits.count);
  loss.run(context, losses, weights, gradient);
}

}  // namespace

void bind_fused(py::module_& module) {
  module.def("evaluate", &evaluate);
  module.def("sum_batch", &sum_batch);
  module.def("scale_batch", &scale_batch);
  module.def("dropout", &dropout);
  module.def("norm_forward", &norm_forward);
  module.def("norm_backward", &norm_backward);
  module.def("cross_entropy", &cross_entropy);
}

}  // namespace mp
