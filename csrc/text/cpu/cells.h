// Splits UTF-8 text into lines, and lines into cells at spaces and tabs.
#pragma once

#include "text/cpu/strings.h"

namespace crf::text {

struct Cells {
  GrowingDictionary distinct;
  std::vector<int32_t> numbers;  // [cells], in reading order
  std::vector<int64_t> widths;   // [newlines + 1], the cells on each line
};

inline Cells split_cells(std::string_view text) {
  Cells cells;
  Lookups lookups(cells.distinct, cells.numbers);
  int64_t width = 0;
  size_t begin = 0;
  for (size_t end = 0; end <= text.size(); ++end) {
    const char byte = end < text.size() ? text[end] : '\n';
    if (byte != ' ' && byte != '\t' && byte != '\n') continue;
    if (end > begin) {
      lookups.add(text.substr(begin, end - begin));
      ++width;
    }
    if (byte == '\n') {
      cells.widths.push_back(width);
      width = 0;
    }
    begin = end + 1;
  }
  lookups.finish();
  return cells;
}

}  // namespace crf::text
