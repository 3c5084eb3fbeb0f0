#include "bindings/call.h"

#include <cmath>

#include "formats/formats.h"

namespace mp {

mp_dtype parse_format(int code) {
  if (code < MP_F32 || code > MP_E5M2) throw py::value_error("unknown format");
  return static_cast<mp_dtype>(code);
}

Operand::Operand(const Fields& fields, const char* name)
    : tensor(std::get<0>(fields), name),
      values{tensor.data, tensor.type,
             is_fp8(tensor.type) ? tensor.type : parse_format(std::get<1>(fields)),
             std::get<2>(fields)} {}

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

Rounding Settings::again(Role role, const std::optional<Scales>& scales) const {
  Rounding result = rounding(role);
  if (scales) result.scale = role == Role::kInput ? scales->first : scales->second;
  result.records = false;
  return result;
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
