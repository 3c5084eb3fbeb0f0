#include "bindings/call.h"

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
  module.def("amax", &amax_of);
  module.def("note_amax", &note_amax);
  module.def("roll_history", &roll_history);
}

}  // namespace mp
