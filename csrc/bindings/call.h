// What the bound functions share: settings, scales, histories and the context of a call.
#pragma once

#include <pybind11/stl.h>

#include "bindings/tensor.h"
#include "layers/operand.h"

namespace mp {

// Rows of a layer's history.
enum class Role : uint8_t { kInput, kWeight, kGradient };

// The scales of input and weight, which a forward pass leaves for its backward pass.
using Scales = std::pair<float, float>;

// Python's `Scheme` of a frozen layer: how the input is rounded, its scale and its zero point, and
// the sides of the weight's blocks.
using Scheme = std::tuple<int, float, int32_t, int64_t, int64_t>;
enum Activations : uint8_t { kUnrounded, kPerRow, kDynamic, kStatic };

// A layer's numerics, as the integers that `Numerics.settings` lists.
class Settings {
 public:
  // Saved graphs hold them in this order.
  enum Field : uint8_t {
    kForwardFormat,
    kGradientFormat,
    kMargin,
    kPowerOfTwo,
    kMostRecent,
    kBf16WeightGradient,
    kExact,
    kRecords,
    kFieldCount
  };
  using Fields = std::array<int, kFieldCount>;

  Settings(const Fields& fields, py::handle history);

  [[nodiscard]] Rounding rounding(Role role, std::optional<float> scale = std::nullopt) const;

  // Rounds the input or the weight as the forward pass did, and records nothing.
  [[nodiscard]] Rounding again(Role role, const std::optional<Scales>& scales) const;

  // Returns `values`, unless the tensor is fp8 and the layer is not.
  [[nodiscard]] Array operand(const Tensor& tensor, const Array& values) const;

  mp_dtype forward_format, gradient_format;
  bool bf16_weight_gradient, exact;

 private:
  ScaleRule rule_;
  bool records_;
  std::optional<Tensor> history_;
};

// A tensor, the format that its values are rounded to, and its scale.
struct Operand {
  using Fields = std::tuple<py::handle, int, float>;

  Operand(const Fields& fields, const char* name);

  Tensor tensor;
  Values values;
};

mp_dtype parse_format(int code);

AmaxHistory history_row(const Tensor& history, int64_t row);

std::optional<Array> read_bias(py::handle bias, int64_t count);

// Reads an optional one-element tensor, which must be finite and positive.
std::optional<float> read_scale(py::handle scale, const char* name);

// Where this thread's products are listed, or null.
std::vector<Trace>*& thread_traces();

Context make_context(int threads, bool exact = false);

// Lets other Python threads run, unless the work is over sooner than a handover.
class ReleaseGil {
 public:
  explicit ReleaseGil(int64_t values) {
    if (values > 4096) release_.emplace();
  }

 private:
  std::optional<py::gil_scoped_release> release_;
};

void bind_runtime(py::module_& module);
void bind_casts(py::module_& module);
void bind_linear(py::module_& module);
void bind_matmul(py::module_& module);
void bind_conv(py::module_& module);
void bind_int8(py::module_& module);
void bind_widened(py::module_& module);
void bind_optim(py::module_& module);

}  // namespace mp
