#include "bindings/call.h"

#include <cmath>

#include "formats/formats.h"

namespace mp {
namespace {

mp_dtype low_precision_format(int code) {
  if (code < MP_BF16 || code > MP_E5M2) throw py::value_error("settings name an unknown format");
  return static_cast<mp_dtype>(code);
}

}  // namespace

Settings::Settings(const Fields& fields, py::handle history)
    : forward_format(low_precision_format(fields[0])),
      gradient_format(low_precision_format(fields[1])),
      exact(fields[5] != 0),
      rule_{fields[2], fields[3] != 0, fields[4] != 0},
      records_(fields[6] != 0),
      history_(optional_tensor(history, "history")) {}

Rounding Settings::rounding(Role role, std::optional<float> scale) const {
  return {role == Role::kGradient ? gradient_format : forward_format, rule_, scale,
          history_ ? history_row(*history_, static_cast<int64_t>(role)) : AmaxHistory(), records_};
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

float* scale_pair(const std::optional<Tensor>& scales) {
  if (!scales || scales->count == 0) return nullptr;
  scales->require(scales->type == MP_F32 && scales->count == 2, "hold two float32 values");
  return static_cast<float*>(scales->contiguous().data);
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
