#include "ops/operand.h"

#include "base/arithmetic.h"
#include "base/formats.h"
#include "base/threads.h"

namespace mp {
namespace {

// A larger copy would no longer stay in the caches, or in a thread's scratch memory.
constexpr int64_t kMaxStagedValues = int64_t{16} << 20;

}  // namespace

Operand::Operand(const Context& context, const Array& tensor, const Rounding& rounding)
    : values{tensor.data, tensor.type, is_fp8(tensor.type) ? tensor.type : rounding.format},
      context_(context),
      tensor_(tensor),
      history_(rounding.records && tensor.count > 0 && !is_fp8(tensor.type) ? rounding.history
                                                                            : AmaxHistory()) {
  if (history_) values.amax = &amax_;
  if (!is_fp8(values.format)) return;
  if (rounding.scale || is_fp8(tensor.type)) {
    values.scale = rounding.scale.value_or(1.0F);
    return;
  }
  float amax = rounding.history.amax(rounding.rule);
  if (amax == 0.0F) {
    amax = finite_amax(context, tensor);
    amax_.raise(amax);
    values.amax = nullptr;
  }
  values.scale = scale_for(amax, rounding.format, rounding.rule);
}

void Operand::copy_to(void* copy) {
  float amax = 0.0F;
  cast(context_, tensor_, {copy, values.format, tensor_.count}, values.divisor(), 1.0F,
       values.amax != nullptr ? &amax : nullptr);
  amax_.raise(amax);
  values = {copy, values.format, values.format, values.scale};
}

bool Operand::may_stage() const {
  const bool is_ready = values.is_rounded() && size_of(values.type) > 1;
  return !is_ready && holds(MP_BF16, values.format) && tensor_.count <= kMaxStagedValues;
}

void Operand::stage(Scratch& scratch, const ChannelLayout* layout, float* sums) {
  auto* const staged = scratch.take<uint16_t>(tensor_.count);
  const auto round = [&](const Runs& runs) {
    float amax = 0.0F;
    mp_convert_args args = values.conversion(MP_BF16);
    args.src = advance(values.data, runs.first * size_of(values.type));
    args.dst = staged + runs.first;
    const bool is_one_run = runs.length == runs.stride;
    args.rows = is_one_run ? 1 : runs.lines;
    args.cols = is_one_run ? runs.lines * runs.length : runs.length;
    args.src_stride = args.dst_stride = runs.stride;
    if (values.amax != nullptr) args.amax = &amax;
    context_.backend.convert(&args);
    amax_.raise(amax);
  };
  if (layout != nullptr) {
    channel_sums(context_, tensor_, *layout, sums, round);
  } else {
    constexpr int64_t kMinPiece = 16384;  // a few microseconds of work, like waking a thread
    const int64_t length = round_up(max(kMinPiece, ceil_div(tensor_.count, context_.threads)), 64);
    parallel_for(ceil_div(tensor_.count, length), context_.threads, [&](int64_t piece) {
      round({piece * length, 1, min(length, tensor_.count - piece * length), 0});
    });
  }
  values = {staged, MP_BF16, MP_BF16, values.scale, {}, true};
}

void Operand::record(bool was_read) {
  if (!history_) return;
  const bool is_known = values.amax == nullptr || (was_read && !values.is_rounded());
  history_.note(is_known ? amax_.get() : finite_amax(context_, tensor_));
}

}  // namespace mp
