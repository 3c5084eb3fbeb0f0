#include "base/arithmetic.h"
#include "base/formats.h"
#include "bindings/call.h"
#include "ops/blocks.h"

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

void cast_in_blocks(py::handle source_object, py::handle target_object, py::handle scales_object,
                    int64_t block_rows, int format, bool power_of_two, int threads) {
  const Tensor source(source_object, "input");
  const Tensor target(target_object, "output");
  const Blocks blocks{block_rows, 1, parse_format(format), power_of_two};
  const auto is_allowed = [&](mp_dtype type) { return !is_fp8(type) || type == blocks.format; };
  target.require(source.dims == 2 && target.count == source.count && is_fp8(blocks.format) &&
                     is_allowed(source.type) && is_allowed(target.type) && target.type != MP_F16 &&
                     is_fp8(source.type) != is_fp8(target.type),
                 "match the input and the format");
  source.require(block_rows >= 1 && block_rows < (1LL << 48),
                 "have blocks that the kernels support");
  const Tensor tensor(scales_object, "scales");
  tensor.require(tensor.type == MP_F32 &&
                     tensor.count == ceil_div(source.size(0), block_rows) * source.size(1),
                 "hold one float32 value for each block");
  auto* const scales = static_cast<float*>(tensor.contiguous().data);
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
  module.def("cast_in_blocks", &cast_in_blocks);
  module.def("amax", &amax_of);
  module.def("note_amax", &note_amax);
  module.def("roll_history", &roll_history);
}

}  // namespace mp
