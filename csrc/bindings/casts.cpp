#include "bindings/call.h"
#include "formats/blocks.h"
#include "formats/formats.h"
#include "runtime/arithmetic.h"

namespace mp {
namespace {

// Returns the source's amax if `encodes`.
float cast_tensor(py::handle source_object, py::handle target_object, py::handle scale_object,
                  bool encodes, int threads) {
  const Array source = Tensor(source_object, "input").contiguous();
  const Tensor target(target_object, "output");
  target.require(target.count == source.count, "have as many elements as the input");
  const Array to = target.contiguous();
  const float scale = read_scale(scale_object, "scale").value_or(1.0F);
  const Context context = make_context(threads);
  const ReleaseGil release(source.count);
  float amax = 0.0F;
  cast(context, source, to, encodes ? scale : 1.0F, encodes ? 1.0F : scale,
       encodes ? &amax : nullptr);
  return amax;
}

float amax_of(py::handle object, int threads) {
  const Array values = Tensor(object, "input").dense();
  const Context context = make_context(threads);
  const ReleaseGil release(values.count);
  return finite_amax(context, values);
}

// Returns the scale. A `copy`, with the tensor's own strides, receives the rounded values.
float choose_scale(py::handle object, uint8_t role, const Settings::Fields& fields,
                   py::handle history, py::handle scale, py::handle copy_object, int threads) {
  if (role > 2) throw py::value_error("unknown role");
  const Array values = Tensor(object, "operand").dense();
  const Rounding rounding =
      Settings(fields, history)
          .rounding(static_cast<Role>(role),
                    read_scale(scale, role == 0 ? "input_scale" : "weight_scale"));
  void* copy = nullptr;
  if (const auto tensor = optional_tensor(copy_object, "copy")) {
    tensor->require(tensor->type == rounding.format && tensor->count == values.count,
                    "match the operand and its format");
    copy = tensor->result().data;
  }
  const Context context = make_context(threads);
  const ReleaseGil release(values.count);
  return round_operand(context, values, rounding, copy).scale;
}

void cast_in_blocks(py::handle source_object, py::handle target_object, py::handle scales_object,
                    int64_t block_rows, int64_t block_cols, int format, bool power_of_two,
                    int threads) {
  const Tensor source(source_object, "input");
  const Tensor target(target_object, "output");
  const Blocks blocks{block_rows, block_cols, parse_format(format), power_of_two};
  const bool stores = is_fp8(source.type) || is_fp8(target.type);
  const auto is_allowed = [&](mp_dtype type) { return !is_fp8(type) || type == blocks.format; };
  target.require(source.dims == 2 && target.count == source.count && is_fp8(blocks.format) &&
                     is_allowed(source.type) && is_allowed(target.type) && target.type != MP_F16 &&
                     !(is_fp8(source.type) && is_fp8(target.type)),
                 "match the input and the format");
  source.require(block_rows >= 1 && block_cols >= 1 && max(block_rows, block_cols) < (1LL << 48) &&
                     (block_cols == 1 || (block_cols % 32 == 0 && !stores)),
                 "have blocks that the kernels support");
  float* scales = nullptr;
  if (stores) {
    const Tensor tensor(scales_object, "scales");
    tensor.require(tensor.type == MP_F32 &&
                       tensor.count == ceil_div(source.size(0), block_rows) * source.size(1),
                   "hold one float32 value for each block");
    scales = static_cast<float*>(tensor.contiguous().data);
  }
  const Array from = source.contiguous();
  const Array to = target.contiguous();
  const Context context = make_context(threads);
  const ReleaseGil release(from.count);
  cast_blocks(context, from, to, source.size(1), blocks, scales);
}

void note_amax(py::handle history, uint8_t row, py::handle object, int threads) {
  if (row > 2) throw py::value_error("a history has three rows");
  history_row(Tensor(history, "history"), row).note(amax_of(object, threads));
}

void roll_history(py::handle object) {
  const Tensor history(object, "history");
  for (int64_t row = 0; row < 3; ++row) history_row(history, row).roll();
}

}  // namespace

void bind_casts(py::module_& module) {
  module.def("cast", &cast_tensor);
  module.def("choose_scale", &choose_scale);
  module.def("cast_in_blocks", &cast_in_blocks);
  module.def("amax", &amax_of);
  module.def("note_amax", &note_amax);
  module.def("roll_history", &roll_history);
}

}  // namespace mp
