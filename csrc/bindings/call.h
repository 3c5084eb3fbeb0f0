// What the bound functions share: settings, scales, histories and the context of a call.
#pragma once

#include <pybind11/stl.h>

#include "bindings/tensor.h"
#include "ops/layer.h"

namespace mp {

// Rows of a layer's history.
enum class Role : uint8_t { kInput, kWeight, kGradient };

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

  [[nodiscard]] LayerNumerics forward(py::handle input_scale, py::handle weight_scale) const;

  // It rounds the input and the weight as the forward pass did, and records only the gradient.
  [[nodiscard]] LayerNumerics backward(const std::optional<Scales>& scales) const;

  // Of the rounded input that a forward pass keeps.
  [[nodiscard]] mp_dtype copy_type() const {
    return bf16_weight_gradient ? MP_BF16 : forward_format;
  }

  // Returns `values`, unless the tensor is fp8 and the layer is not.
  [[nodiscard]] Array operand(const Tensor& tensor, const Array& values) const;

  mp_dtype forward_format, gradient_format;
  bool bf16_weight_gradient, exact;

 private:
  [[nodiscard]] Rounding rounding(Role role, std::optional<float> scale) const;

  ScaleRule rule_;
  bool records_;
  std::optional<Tensor> history_;
};

mp_dtype parse_format(int code);

// Also an integer type.
mp_dtype parse_type(int code);

AmaxHistory history_row(const Tensor& history, int64_t row);

std::optional<Array> read_bias(py::handle bias, int64_t count);

// A float tensor that is about to be filled.
Array result_of(const Tensor& tensor);

// The copy that a forward pass is to fill, if any. It has the input's size and the settings' type.
std::optional<Array> read_copy(const std::optional<Tensor>& copy, const Tensor& input,
                               const Settings& settings);

// Runs a backward pass without the GIL. Returns the bias's gradient if `channels` is given, and
// otherwise None.
py::object run_backward(const Layer& layer, const Settings& settings,
                        const std::optional<Scales>& scales, Backward pass, py::handle like,
                        std::optional<int64_t> channels, int threads);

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
void bind_attention(py::module_& module);
void bind_fused(py::module_& module);
void bind_weight(py::module_& module);
void bind_frozen(py::module_& module);
void bind_experts(py::module_& module);
void bind_optim(py::module_& module);
void bind_instructions(py::module_& module);
void bind_program(py::module_& module);
void bind_watch(py::module_& module);

}  // namespace mp
