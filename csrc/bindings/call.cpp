#include "bindings/call.h"

#include <cmath>

#include "base/formats.h"

namespace mp {

mp_dtype parse_format(int code) {
  if (code < MP_F32 || code > MP_E5M2) throw py::value_error("unknown format");
  return static_cast<mp_dtype>(code);
}

Settings::Settings(const Fields& fields, py::handle history)
    : forward_format(parse_format(fields[kForwardFormat])),
      gradient_format(parse_format(fields[kGradientFormat])),
      bf16_weight_gradient(fields[kBf16WeightGradient] != 0),
      exact(fields[kExact] != 0),
      rule_{fields[kMargin], fields[kPowerOfTwo] != 0, fields[kMostRecent] != 0},
      records_(fields[kRecords] != 0),
      history_(optional_tensor(history, "history")) {}

Rounding Settings::rounding(Role role, std::optional<float> scale) const {
  return {role == Role::kGradient ? gradient_format : forward_format, rule_, scale,
          history_ ? history_row(*history_, static_cast<int64_t>(role)) : AmaxHistory(), records_};
}

LayerNumerics Settings::forward(py::handle input_scale, py::handle weight_scale) const {
  return {rounding(Role::kInput, read_scale(input_scale, "input_scale")),
          rounding(Role::kWeight, read_scale(weight_scale, "weight_scale")),
          {},
          bf16_weight_gradient};
}

LayerNumerics Settings::backward(const std::optional<Scales>& scales) const {
  LayerNumerics numerics{rounding(Role::kInput, scales ? scales->first : std::optional<float>()),
                         rounding(Role::kWeight, scales ? scales->second : std::optional<float>()),
                         rounding(Role::kGradient, std::nullopt), bf16_weight_gradient};
  numerics.input.records = numerics.weight.records = false;
  return numerics;
}

Array Settings::operand(const Tensor& tensor, const Array& values) const {
  tensor.require(is_fp8(forward_format) || !is_fp8(tensor.type), "not be fp8 in a 16-bit layer");
  return values;
}

std::optional<Array> read_bias(py::handle bias, int64_t count) {
  if (bias.is_none()) return std::nullopt;
  const Tensor tensor(bias, "bias");
  tensor.require(tensor.dims == 1 && tensor.count == count && !is_fp8(tensor.type),
                 "hold one float for each output feature");
  return tensor.contiguous();
}

Array result_of(const Tensor& tensor) {
  tensor.require(!is_fp8(tensor.type), "not be fp8");
  return tensor.result();
}

std::optional<Array> read_copy(const std::optional<Tensor>& copy, const Tensor& input,
                               const Settings& settings) {
  if (!copy) return std::nullopt;
  copy->require(copy->type == settings.copy_type() && copy->count == input.count,
                "match the input and its format");
  return copy->result();
}

py::object run_backward(const Layer& layer, const Settings& settings,
                        const std::optional<Scales>& scales, Backward pass, py::handle like,
                        std::optional<int64_t> channels, int threads) {
  if (is_fp8(pass.gradient.type)) throw py::type_error("the output's gradient must not be fp8");
  const LayerNumerics numerics = settings.backward(scales);
  const Context context = make_context(threads, settings.exact);
  py::object bias_gradient = py::none();
  if (channels) {
    const NewTensor sums(like, {*channels}, MP_F32);
    bias_gradient = sums.object;
    pass.bias_gradient = static_cast<float*>(sums.array.data);
  }
  {
    const int64_t results = pass.input_gradient ? pass.input_gradient->count : 0;
    const ReleaseGil release(pass.gradient.count + pass.weight.count + pass.input.count + results);
    layer.backward(context, numerics, pass);
  }
  return bias_gradient;
}

AmaxHistory history_row(const Tensor& history, int64_t row) {
  history.require(history.type == MP_F32 && history.dims == 2 && history.size(0) == 3 &&
                      history.size(1) >= 2 && history.is_contiguous(),
                  "be a contiguous float32 tensor of shape [3, 1 + length]");
  return {static_cast<float*>(history.data) + row * history.size(1), history.size(1) - 1};
}

std::optional<float> read_scale(py::handle scale, const char* name) {
  if (scale.is_none()) return std::nullopt;
  const Tensor tensor(scale, name);
  tensor.require(tensor.count == 1 && tensor.type == MP_F32, "be one float32 value");
  const float value = *static_cast<const float*>(tensor.data);
  if (!std::isfinite(value) || value <= 0.0F) {
    throw py::value_error(std::string(name) + " must be finite and positive, got " +
                          std::string(py::str(py::float_(value))));
  }
  return value;
}

std::vector<Trace>*& thread_traces() {
  thread_local std::vector<Trace>* traces = nullptr;
  return traces;
}

Context make_context(int threads, bool exact) {
  if (threads < 1 || threads > 4096) throw py::value_error("threads must be from 1 to 4096");
  return {current_backend(), threads, exact, thread_traces()};
}

}  // namespace mp
