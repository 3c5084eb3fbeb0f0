// Gives a layer's tensors their format and scale, with as few passes over them as it can.
#pragma once

#include <optional>

#include "gemm/matrix.h"
#include "ops/channel_sums.h"
#include "ops/scaling.h"

namespace mp {

// How one tensor of a layer is rounded. In fp8 the scale is the given one, or comes from the
// history, or else from the tensor itself.
struct Rounding {
  mp_dtype format = MP_BF16;
  ScaleRule rule;
  std::optional<float> scale;
  AmaxHistory history;
  bool records = false;  // notes the tensor's amax in the history
};

// It is rounded as products read it, unless `copy_to` or `stage` has done that. Whichever pass
// comes first also takes the amax.
class Operand {
 public:
  Operand(const Context& context, const Array& tensor, const Rounding& rounding);

  // Writes the rounded values, in their format, and refers to them from then on.
  void copy_to(void* copy);

  // Whether reading it takes more than a copy, and a rounded copy is within the size limit.
  [[nodiscard]] bool may_stage() const;

  // Rounds it once, into 16 bits of scratch memory. With a `layout`, the same pass sums its
  // channels.
  void stage(Scratch& scratch, const ChannelLayout* layout = nullptr, float* sums = nullptr);

  // Notes the amax in the history. `was_read`: a MatrixSource has read all of `values`.
  void record(bool was_read);

  Values values;

 private:
  const Context& context_;
  const Array tensor_;
  const AmaxHistory history_;  // if it records
  SharedAmax amax_;
};

}  // namespace mp
