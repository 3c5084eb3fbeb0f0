// Makes the instructions of a program from plain tuples.
#include "program/instructions.h"

#include "bindings/scheme.h"
#include "bindings/terms.h"

namespace mp {
namespace {

using Sizes = std::vector<int64_t>;
// The result, the operands, and the terms.
using FormulaFields = std::tuple<size_t, std::vector<size_t>, TermFields>;
// In the order of ConvSteps.
using ConvFields = std::tuple<size_t, Sizes, Sizes, Sizes, Sizes, int64_t, bool>;
// The scales, the scheme, the codes' type, and whether the product is integer and the codes packed.
using FrozenFields = std::tuple<size_t, Scheme, int, bool, bool>;

Formula formula_of(const FormulaFields& fields) {
  return {std::get<0>(fields), std::get<1>(fields), terms_of(std::get<2>(fields))};
}

InstructionPointer layer_instruction(size_t input, size_t weight, std::optional<size_t> bias,
                                     const std::optional<ConvFields>& conv,
                                     const std::optional<FrozenFields>& frozen, int format,
                                     bool exact, std::optional<int64_t> key,
                                     const FormulaFields& formula) {
  LayerSteps steps{input, weight, bias, std::nullopt, std::nullopt, parse_format(format),
                   exact, key};
  if (conv) steps.conv = std::apply([](const auto&... each) { return ConvSteps{each...}; }, *conv);
  if (frozen) {
    const auto& [scales, scheme, type, is_integer, is_packed] = *frozen;
    steps.frozen = {scales, block_of(scheme).first, block_of(scheme).second, is_packed,
                    coding_of(scheme, parse_type(type), is_integer)};
  }
  return make_layer(std::move(steps), formula_of(formula));
}

InstructionPointer norm_instruction(size_t input, bool centres, float epsilon,
                                    const std::optional<std::pair<int64_t, Scheme>>& codes,
                                    const FormulaFields& formula) {
  std::optional<Reuse> reuse;
  if (const auto coding = codes ? coding_of(codes->second, MP_I8, true) : std::nullopt;
      codes && coding)
    reuse = {codes->first, *coding};
  return make_norm(input, centres, epsilon, formula_of(formula), reuse);
}

InstructionPointer attention_instruction(size_t query, size_t key, size_t value, size_t result,
                                         std::optional<size_t> mask, std::optional<float> scale,
                                         float cap, bool causal, int format, bool may_round) {
  return make_attention(
      {query, key, value, result, mask, scale, cap, causal, parse_format(format), may_round});
}

}  // namespace

mp_dtype parse_type(int code) {
  expect(code >= 0 && code <= MP_I32, "a view has an unknown type");
  return static_cast<mp_dtype>(code);
}

void bind_instructions(py::module_& module) {
  const py::class_<Instruction, InstructionPointer> opaque(module, "Instruction");
  module.def("pointwise_instruction",
             [](const FormulaFields& formula) { return make_pointwise(formula_of(formula)); });
  module.def("layer_instruction", &layer_instruction);
  module.def("norm_instruction", &norm_instruction);
  module.def("lookup_instruction", &make_lookup);
  module.def("attention_instruction", &attention_instruction);
}

}  // namespace mp
