// Helpers for messages.
#pragma once

#include <string>
#include <vector>

namespace mp {

inline std::string join(const std::vector<std::string>& words) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : ", ") + word;
  return text;
}

}  // namespace mp
