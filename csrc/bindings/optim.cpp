#include <algorithm>

#include "bindings/call.h"
#include "ops/update.h"

namespace mp {
namespace {

// The weight, its low bits, the gradient, the mean, the square and the peak, all laid out alike.
// Adam's mean and square may both be pairs of 8-bit codes and their tops.
// Then the noise, and the factors in the order of `Factors` in Python.
using UpdateFields = std::tuple<py::object, py::object, py::object, py::object, py::object,
                                py::object, uint32_t, std::array<float, 11>>;

template <class T>
T* companion(py::handle object, const char* name, mp_dtype type, int64_t count, bool is_needed) {
  if (object.is_none() && !is_needed) return nullptr;
  const Tensor tensor(object, name);
  tensor.require(tensor.type == type && tensor.count == count,
                 "have the parameter's size and the update's dtype");
  return static_cast<T*>(tensor.dense().data);
}

MomentCodes read_codes_and_tops(py::handle pair, int64_t count) {
  const auto [codes_object, tops] = pair.cast<std::pair<py::object, py::object>>();
  const int64_t blocks = ceil_div(count, MP_MOMENT_BLOCK);
  const Tensor codes(codes_object, "a moment's codes", Tensor::Kind::kCodes);
  codes.require(codes.count == blocks * MP_MOMENT_BLOCK, "cover the parameter, in whole blocks");
  return {static_cast<uint8_t*>(codes.contiguous().data),
          companion<float>(tops, "a moment's tops", MP_F32, blocks, true)};
}

using Held = std::array<py::handle, 5>;  // those tensors but the gradient

Update read_held(mp_update_rule rule, const Held& held) {
  const auto& [weight_object, low, mean, square, peak] = held;
  const Tensor weight(weight_object, "parameter");
  weight.require(weight.type == MP_BF16, "be bfloat16");
  const int64_t count = weight.count;
  Update update{};
  mp_update_args& args = update.args;
  args.weight = static_cast<uint16_t*>(weight.dense().data);
  args.low = companion<int16_t>(low, "low bits", MP_BF16, count, false);
  if (rule == MP_ADAM && py::isinstance<py::tuple>(mean)) {
    update.mean = read_codes_and_tops(mean, count);
    update.square = read_codes_and_tops(square, count);
  } else {
    args.mean = companion<float>(mean, "optimizer state", MP_F32, count, rule == MP_ADAM);
    args.square = companion<float>(square, "optimizer state", MP_F32, count, rule != MP_SGD);
  }
  args.peak = companion<float>(peak, "optimizer state", MP_F32, count, false);
  args.count = count;
  args.rule = rule;
  return update;
}

// Remembers a small parameter's tensors, which take longer to check than to update. It would keep
// a large one's memory alive.
class CheckedUpdate {
 public:
  Update get(mp_update_rule rule, const Held& held, int64_t count) {
    const auto is_same = [](const std::optional<Witness>& witness, py::handle tensor) {
      return witness ? witness->vouches_for(tensor) : tensor.is_none();
    };
    if (update_.args.rule == rule && update_.args.count == count && count > 0 &&
        std::equal(witnesses_.begin(), witnesses_.end(), held.begin(), is_same)) {
      return update_;
    }
    const Update update = read_held(rule, held);
    CheckedUpdate fresh;
    if (update.args.count <= kMaxValues && update.mean.codes == nullptr) {
      fresh.update_ = update;
      for (size_t i = 0; i < held.size(); ++i) {
        if (!held[i].is_none()) fresh.witnesses_[i].emplace(held[i]);
      }
    }
    std::swap(*this, fresh);
    return update;
  }

 private:
  static constexpr int64_t kMaxValues = 1 << 16;

  Update update_{};
  std::array<std::optional<Witness>, std::tuple_size_v<Held>> witnesses_;
};

Update read_update(mp_update_rule rule, const UpdateFields& fields, CheckedUpdate* checked) {
  const auto& [weight, low, gradient_object, mean, square, peak, noise, factors] = fields;
  const Held held{weight, low, mean, square, peak};
  const Tensor gradient(gradient_object, "gradient");
  Update update =
      checked != nullptr ? checked->get(rule, held, gradient.count) : read_held(rule, held);
  mp_update_args& args = update.args;
  gradient.require(
      gradient.count == args.count && (gradient.type == MP_BF16 || gradient.type == MP_F32),
      "have the parameter's size, in bfloat16 or float32");
  args.gradient = gradient.dense().data;
  args.gradient_type = gradient.type;
  args.noise = noise;
  size_t next = 0;
  for (float* factor :
       {&args.sign, &args.decay, &args.shrink, &args.rate, &args.epsilon, &args.mean_keep,
        &args.mean_gain, &args.square_keep, &args.square_gain, &args.root_scale}) {
    *factor = factors[next++];
  }
  args.nesterov = factors[next] != 0.0F ? 1 : 0;
  return update;
}

// Checks every tensor before it changes any. `checked` may be shorter than the updates.
void update(int rule, const std::vector<UpdateFields>& all_fields, int threads,
            const std::vector<CheckedUpdate*>& checked) {
  if (rule < MP_SGD || rule > MP_ADAM) throw py::value_error("unknown update rule");
  std::vector<Update> updates;
  updates.reserve(all_fields.size());
  int64_t total = 0;
  for (const UpdateFields& fields : all_fields) {
    updates.push_back(
        read_update(static_cast<mp_update_rule>(rule), fields,
                    updates.size() < checked.size() ? checked[updates.size()] : nullptr));
    total += updates.back().args.count;
  }
  const Context context = make_context(threads);
  const ReleaseGil release(total);
  update_all(context, updates);
}

// Values that are levels already keep their bits.
void recode_moment(py::handle values_object, py::handle pair, bool is_signed, bool encodes) {
  const Tensor values(values_object, "a moment");
  values.require(values.type == MP_F32 && values.count % MP_MOMENT_BLOCK == 0,
                 "be whole blocks of float32");
  const MomentCodes moment = read_codes_and_tops(pair, values.count);
  const mp_moments_args args{static_cast<float*>(values.contiguous().data),
                             moment.codes,
                             moment.tops,
                             values.count / MP_MOMENT_BLOCK,
                             is_signed ? 1 : 0,
                             encodes ? 1 : 0,
                             0};
  const Context context = make_context(1);
  const ReleaseGil release(values.count);
  if (args.blocks > 0) context.backend.moments(&args);
}

}  // namespace

void bind_optim(py::module_& module) {
  py::class_<CheckedUpdate>(module, "CheckedUpdate").def(py::init<>());
  module.def("update", &update, py::arg(), py::arg(), py::arg(), py::arg() = py::tuple());
  module.def("recode_moment", &recode_moment);
  module.def("prefer_huge_pages",
             [](py::handle object) { static_cast<void>(Tensor(object, "tensor").result()); });
}

}  // namespace mp
