#include "ops/attention.h"

#include "bindings/call.h"

namespace mp {
namespace {

View heads_of(py::handle object, const char* name, Tensor::Kind kind = Tensor::Kind::kFloat) {
  const Tensor tensor(object, name, kind);
  tensor.require(tensor.dims == 4, "have 4 dimensions");
  return tensor.view();
}

void attention(py::handle query, py::handle key, py::handle value, py::handle mask,
               py::handle result, py::handle logsumexp, std::optional<float> scale, bool causal,
               int format, int threads) {
  Attention call{heads_of(query, "query"),
                 heads_of(key, "key"),
                 heads_of(value, "value"),
                 heads_of(result, "result"),
                 std::nullopt,
                 scale,
                 0.0F,
                 causal,
                 parse_format(format),
                 false};
  if (!mask.is_none()) call.mask = heads_of(mask, "mask", Tensor::Kind::kWords);
  if (!logsumexp.is_none()) call.logsumexp = heads_of(logsumexp, "logsumexp");
  const Context context = make_context(threads);
  const ReleaseGil release(call.query.count() + call.key.count());
  attend(context, call);
}

}  // namespace

void bind_attention(py::module_& module) { module.def("attention", &attention); }

}  // namespace mp
