// Reads a formula's terms.
#pragma once

#include <tuple>

#include "ops/pointwise.h"

namespace mp {

// Each term's kind, index and constant.
using TermFields = std::vector<std::tuple<int, int, float>>;

inline std::vector<Term> terms_of(const TermFields& fields) {
  std::vector<Term> terms;
  for (const auto& [kind, index, constant] : fields) {
    expect(kind >= 0 && kind <= static_cast<int>(Term::Kind::kFunction),
           "a term is of an unknown kind");
    terms.push_back({static_cast<Term::Kind>(kind), index, constant});
  }
  return terms;
}

}  // namespace mp
