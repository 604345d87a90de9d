// Finds where the sequences of a stream end, without reading their cells.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace crf::text {

// What lies before a point in the text.
struct Mark {
  int64_t bytes = 0, lines = 0, tokens = 0, cells = 0;
};

inline bool is_gap(char byte) { return (byte == ' ') | (byte == '\t') | (byte == '\n'); }

// A cell is counted at its last byte, so `text` must end in a gap.
inline int64_t count_cells(std::string_view text) {
  int64_t cells = 0;
  for (size_t i = 1; i < text.size(); ++i) cells += is_gap(text[i]) & !is_gap(text[i - 1]);
  return cells;
}

// `line` ends in its newline.
inline bool holds_token(std::string_view line) {
  constexpr std::string_view kDocumentStart = "-DOCSTART-";
  while (line.front() == ' ' || line.front() == '\t') line.remove_prefix(1);
  if (line.starts_with(kDocumentStart)) return !is_gap(line[kDocumentStart.size()]);
  return line.front() != '\n';
}

// A mark after each line that closes a sequence, and a last one after the last whole line.
inline std::vector<Mark> mark_sequences(std::string_view text) {
  std::vector<Mark> marks;
  Mark mark;
  int64_t begin = 0;  // of the tokens whose cells are not counted yet
  const auto count_up_to = [&](int64_t end) {
    mark.cells += count_cells(text.substr(begin, end - begin));
  };
  for (size_t newline; (newline = text.find('\n', mark.bytes)) != text.npos;) {
    const int64_t line = mark.bytes;
    mark.bytes = newline + 1;
    ++mark.lines;
    if (holds_token(text.substr(line, mark.bytes - line))) {
      ++mark.tokens;
      continue;
    }
    if (begin < line) {
      count_up_to(line);
      marks.push_back(mark);
    }
    begin = mark.bytes;
  }
  count_up_to(mark.bytes);
  marks.push_back(mark);
  return marks;
}

}  // namespace crf::text
