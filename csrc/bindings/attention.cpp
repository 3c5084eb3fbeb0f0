#include "bindings/call.h"
#include "ops/attention_gradient.h"

namespace mp {
namespace {

// The probability and the seed.
using DropoutFields = std::optional<std::pair<double, uint64_t>>;

View heads_of(py::handle object, const char* name, Tensor::Kind kind = Tensor::Kind::kFloat) {
  const Tensor tensor(object, name, kind);
  tensor.require(tensor.dims == 4, "have 4 dimensions");
  return tensor.view();
}

Attention call_of(py::handle query, py::handle key, py::handle value, py::handle mask,
                  py::handle result, std::optional<float> scale, bool causal, int format,
                  const DropoutFields& dropout) {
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
  if (dropout) call.dropout.emplace(dropout->first, dropout->second);
  return call;
}

void attention(py::handle query, py::handle key, py::handle value, py::handle mask,
               py::handle result, std::optional<float> scale, bool causal, int format,
               const DropoutFields& dropout, py::handle logsumexp, int threads) {
  Attention call = call_of(query, key, value, mask, result, scale, causal, format, dropout);
  if (!logsumexp.is_none()) call.logsumexp = heads_of(logsumexp, "logsumexp");
  const Context context = make_context(threads);
  const ReleaseGil release(call.query.count() + call.key.count());
  attend(context, call);
}

void attention_backward(py::handle query, py::handle key, py::handle value, py::handle mask,
                        py::handle gradient, std::optional<float> scale, bool causal, int format,
                        const DropoutFields& dropout, const std::array<py::object, 3>& found,
                        bool exact, int threads) {
  const Attention call = call_of(query, key, value, mask, gradient, scale, causal, format, dropout);
  const AttentionGradients out{heads_of(found[0], "the query's gradient"),
                               heads_of(found[1], "the key's gradient"),
                               heads_of(found[2], "the value's gradient")};
  const Context context = make_context(threads, exact);
  const ReleaseGil release(call.query.count() + call.key.count());
  attend_backward(context, call, out);
}

}  // namespace

void bind_attention(py::module_& module) {
  module.def("attention", &attention);
  module.def("attention_backward", &attention_backward);
}

}  // namespace mp
