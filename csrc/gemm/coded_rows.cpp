#include "gemm/coded_rows.h"

#include "gemm/packed.h"
#include "gemm/unit_scope.h"

namespace mp {

CodedRows::CodedRows(const Backend& backend, int64_t rows, int64_t depth, char* room)
    : Source({MP_I8, MP_I8}),
      group(codes_kernel(backend).mr),
      backend_(backend),
      depth_(depth),
      scales_(reinterpret_cast<float*>(room)),
      panels_(room + round_up(4 * rows, 64)) {
  is_packed = true;
  factor_depth = depth;
}

int64_t CodedRows::bytes(const Backend& backend, int64_t rows, int64_t depth) {
  const int64_t group = codes_kernel(backend).mr;
  return round_up(4 * rows, 64) + ceil_div(rows, group) * MP_CODE_PANEL_BYTES(group, depth);
}

void CodedRows::fill(const Values& all, const Coding& coding, int64_t first, int64_t count) const {
  Plan plan{};
  plan.route = {Unit::kInt8, nullptr, group, MP_PANEL_COLS, ""};
  plan.rows.piece = round_up(count, group);
  plan.depth.piece = round_up(depth_, 64);
  const MatrixSource source(all, depth_, 1);
  Panels own;
  own.panel_bytes = MP_CODE_PANEL_BYTES(group, depth_);
  own.room = panels_ + first / group * own.panel_bytes;
  own.factor_room = scales_ + first;
  Scratch scratch;
  const UnitScope unit(backend_, nullptr);
  Packer(backend_, plan, source, &coding, depth_, Side::kA, scratch)
      .pack({0, first, count, 0, depth_}, own);
}

const char* CodedRows::panels(const Window& window) const {
  return panels_ + window.row / group * MP_CODE_PANEL_BYTES(group, depth_);
}

const float* CodedRows::factors(const Window& window, float* /*room*/) const {
  return scales_ + window.row;
}

}  // namespace mp
