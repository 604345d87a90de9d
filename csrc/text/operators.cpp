// The text operators: their argument checks, allocation and registration.
#include <tuple>
#include <utility>

#include "core/binding.h"
#include "text/cpu/cells.h"
#include "text/cpu/expansion.h"
#include "text/cpu/fields.h"

namespace crf::text {
namespace {

Tensor checked_input(const Tensor& tensor, const char* name, ScalarType dtype, int64_t dimensions) {
  require(tensor.is_cpu(), name, " must be on the CPU");
  require(tensor.dim() == dimensions, name, " must have ", dimensions, " dimensions, got ",
          tensor.dim());
  return checked(tensor, name, dtype, shape_of(tensor), tensor);
}

template <class Element>
std::span<const Element> elements(const Tensor& tensor) {
  return {pointer<const Element>(tensor), static_cast<size_t>(tensor.numel())};
}

std::string_view characters(const Tensor& tensor) {
  return {pointer<const char>(tensor), static_cast<size_t>(tensor.numel())};
}

template <class Range>
Tensor to_tensor(const Range& range, ScalarType dtype, const Tensor& beside) {
  Tensor tensor = empty({std::ssize(range)}, dtype, beside);
  std::ranges::copy(range, pointer<std::ranges::range_value_t<Range>>(tensor));
  return tensor;
}

void require_offsets(std::span<const int64_t> offsets, const char* name, int64_t total) {
  require(!offsets.empty() && offsets.front() == 0 && offsets.back() == total &&
              std::ranges::is_sorted(offsets),
          name, " must rise from 0 to ", total);
}

// Keeps the tensors behind a view of strings alive.
struct StringTensors {
  StringTensors(const Tensor& bytes, const Tensor& offsets)
      : bytes(checked_input(bytes, "string bytes", ScalarType::Byte, 1)),
        offsets(checked_input(offsets, "string offsets", ScalarType::Long, 1)) {
    require(offsets.numel() >= 1 && offsets.numel() - 1 <= std::numeric_limits<int32_t>::max(),
            "string offsets must have 1 to 2^31 elements, got ", offsets.numel());
  }

  Strings view() const { return {characters(bytes), elements<int64_t>(offsets)}; }

  Tensor bytes, offsets;
};

// A dictionary with the table that `hash_table` made for it.
struct DictionaryTensors {
  DictionaryTensors(const Tensor& bytes, const Tensor& offsets, const Tensor& table)
      : strings(bytes, offsets),
        table(checked(table, "table", ScalarType::Int,
                      {static_cast<int64_t>(table_size(strings.view().size())), 2},
                      strings.bytes)) {}

  FixedDictionary view() const {
    return {strings.view(), {pointer<const Slot>(table), static_cast<size_t>(table.size(0))}};
  }

  StringTensors strings;
  Tensor table;
};

// A template bound to a corpus. `pieces` [P, 3] lists (field, row, marks_ends) for each macro, and
// (-1, 0, on_edges) for the end of each rule. `strings` holds the literal text before each piece,
// and then the fields' values, which `field_offsets` [F + 1] divides. `fields` [F, N] gives each
// token's value.
class Expansion {
 public:
  Expansion(const Tensor& pieces, const StringTensors& strings, const Tensor& field_offsets,
            const Tensor& fields, const Tensor& sequence_offsets)
      : strings_(strings),
        fields_(checked_input(fields, "fields", ScalarType::Int, 2)),
        sequence_offsets_(checked_input(sequence_offsets, "sequence_offsets", ScalarType::Long, 1)),
        tokens_(fields_.size(1)) {
    require_offsets(elements<int64_t>(sequence_offsets_), "sequence_offsets", tokens_);
    const Tensor program = checked_input(pieces, "pieces", ScalarType::Int, 2);
    require(program.size(1) == 3, "pieces must have 3 columns, got ", program.size(1));
    require(program.size(0) <= strings_.view().size(), "each piece needs a literal string");
    read_rules(elements<int32_t>(program), read_fields(field_offsets, program.size(0)));
  }

  // (attributes, token_offsets)
  template <class Dictionary>
  std::tuple<Tensor, Tensor> run(Dictionary& dictionary) const {
    Tensor attributes = empty({tokens_ * std::ssize(rules_)}, ScalarType::Int, fields_);
    Tensor token_offsets = empty({tokens_ + 1}, ScalarType::Long, fields_);
    expand(rules_, elements<int64_t>(sequence_offsets_), dictionary, pointer<int32_t>(attributes),
           pointer<int64_t>(token_offsets));
    const int64_t count = pointer<int64_t>(token_offsets)[tokens_];
    return {torch::stable::narrow(attributes, 0, 0, count), token_offsets};
  }

 private:
  std::vector<Field> read_fields(const Tensor& field_offsets, int64_t literals) {
    const Strings strings = strings_.view();
    for (int64_t i = literals; i < strings.size(); ++i) values_.push_back(strings[i]);
    const Tensor checked_offsets =
        checked(field_offsets, "field_offsets", ScalarType::Long, {fields_.size(0) + 1}, fields_);
    const auto offsets = elements<int64_t>(checked_offsets);
    require_offsets(offsets, "field_offsets", std::ssize(values_));

    std::vector<Field> fields;
    for (int64_t f = 0; f < fields_.size(0); ++f) {
      const int64_t size = offsets[f + 1] - offsets[f];
      const auto numbers = elements<int32_t>(fields_).subspan(f * tokens_, tokens_);
      require(std::ranges::all_of(numbers, [size](int32_t n) { return 0 <= n && n < size; }),
              "field ", f, " has a value number outside [0, ", size, ")");
      fields.push_back({std::span(values_).subspan(offsets[f], size), numbers.data()});
    }
    return fields;
  }

  void read_rules(std::span<const int32_t> pieces, const std::vector<Field>& fields) {
    std::vector<Macro> macros;
    for (size_t p = 0; p < pieces.size() / 3; ++p) {
      const int32_t field = pieces[3 * p], row = pieces[3 * p + 1];
      const bool flag = pieces[3 * p + 2] != 0;
      require(-1 <= field && field < std::ssize(fields), "piece ", p, " reads field ", field,
              " of ", fields.size());
      require(row != std::numeric_limits<int32_t>::min(), "piece ", p, " reads too far back");
      if (field >= 0) {
        macros.push_back({strings_.view()[p], fields[field], row, flag});
      } else {
        rules_.push_back({std::exchange(macros, {}), strings_.view()[p], flag});
      }
    }
    require(macros.empty(), "the last piece must end a rule");
  }

  StringTensors strings_;
  Tensor fields_, sequence_offsets_;
  int64_t tokens_;
  std::vector<std::string_view> values_;
  std::vector<Rule> rules_;
};

// (each cell's number, each line's width, the distinct cells' bytes and offsets)
std::tuple<Tensor, Tensor, Tensor, Tensor> split(Tensor text) {
  text = checked_input(text, "text", ScalarType::Byte, 1);
  const Cells cells = split_cells(characters(text));
  const Strings distinct = cells.distinct.strings();
  return {to_tensor(cells.numbers, ScalarType::Int, text),
          to_tensor(cells.widths, ScalarType::Long, text),
          to_tensor(distinct.bytes, ScalarType::Byte, text),
          to_tensor(distinct.offsets, ScalarType::Long, text)};
}

// The same for fields, and then their values
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> split_at_tabs(Tensor text, bool has_values) {
  text = checked_input(text, "text", ScalarType::Byte, 1);
  const Fields fields = split_fields(characters(text), has_values);
  const Strings distinct = fields.distinct.strings();
  return {to_tensor(fields.numbers, ScalarType::Int, text),
          to_tensor(fields.widths, ScalarType::Long, text),
          to_tensor(distinct.bytes, ScalarType::Byte, text),
          to_tensor(distinct.offsets, ScalarType::Long, text),
          to_tensor(fields.values, ScalarType::Float, text)};
}

// Slots as int32 [size, 2]. The hash is the C++ library's, so a table is never saved.
Tensor hash_table(Tensor bytes, Tensor offsets) {
  const StringTensors strings(bytes, offsets);
  const size_t size = table_size(strings.view().size());
  Tensor table = empty({static_cast<int64_t>(size), 2}, ScalarType::Int, bytes);
  fill_table(strings.view(), {pointer<Slot>(table), size});
  return table;
}

// (attributes, token_offsets, the new dictionary's bytes and offsets)
std::tuple<Tensor, Tensor, Tensor, Tensor> collect_attributes(Tensor pieces, Tensor bytes,
                                                              Tensor offsets, Tensor field_offsets,
                                                              Tensor fields,
                                                              Tensor sequence_offsets) {
  const Expansion expansion(pieces, {bytes, offsets}, field_offsets, fields, sequence_offsets);
  GrowingDictionary dictionary;
  auto [attributes, token_offsets] = expansion.run(dictionary);
  return {attributes, token_offsets, to_tensor(dictionary.strings().bytes, ScalarType::Byte, bytes),
          to_tensor(dictionary.strings().offsets, ScalarType::Long, bytes)};
}

// (attributes, token_offsets), without the attributes that the dictionary lacks
std::tuple<Tensor, Tensor> find_attributes(Tensor pieces, Tensor bytes, Tensor offsets,
                                           Tensor field_offsets, Tensor fields,
                                           Tensor sequence_offsets, Tensor known_bytes,
                                           Tensor known_offsets, Tensor table) {
  const Expansion expansion(pieces, {bytes, offsets}, field_offsets, fields, sequence_offsets);
  const DictionaryTensors known(known_bytes, known_offsets, table);
  const FixedDictionary dictionary = known.view();
  return expansion.run(dictionary);
}

// Each string's number in the dictionary, or -1.
Tensor look_up(Tensor bytes, Tensor offsets, Tensor known_bytes, Tensor known_offsets,
               Tensor table) {
  const StringTensors strings(bytes, offsets);
  const DictionaryTensors known(known_bytes, known_offsets, table);
  const Strings keys = strings.view();
  const FixedDictionary dictionary = known.view();
  std::vector<int32_t> numbers;
  Lookups lookups(dictionary, numbers);
  for (int64_t i = 0; i < keys.size(); ++i) lookups.add(keys[i]);
  lookups.finish();
  return to_tensor(numbers, ScalarType::Int, strings.bytes);
}

}  // namespace

CRF_LIBRARY(m) {
  m.def("split_cells(Tensor text) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def("split_fields(Tensor text, bool has_values) -> (Tensor, Tensor, Tensor, Tensor, Tensor)");
  m.def("hash_table(Tensor bytes, Tensor offsets) -> Tensor");
  m.def(
      "look_up(Tensor bytes, Tensor offsets, Tensor known_bytes, Tensor known_offsets, "
      "Tensor table) -> Tensor");
  m.def(
      "collect_attributes(Tensor pieces, Tensor bytes, Tensor offsets, Tensor field_offsets, "
      "Tensor fields, Tensor sequence_offsets) -> (Tensor, Tensor, Tensor, Tensor)");
  m.def(
      "find_attributes(Tensor pieces, Tensor bytes, Tensor offsets, Tensor field_offsets, "
      "Tensor fields, Tensor sequence_offsets, Tensor known_bytes, Tensor known_offsets, "
      "Tensor table) -> (Tensor, Tensor)");
}

CRF_LIBRARY_IMPL(CPU, m) {
  m.impl("split_cells", TORCH_BOX(&split));
  m.impl("split_fields", TORCH_BOX(&split_at_tabs));
  m.impl("hash_table", TORCH_BOX(&hash_table));
  m.impl("look_up", TORCH_BOX(&look_up));
  m.impl("collect_attributes", TORCH_BOX(&collect_attributes));
  m.impl("find_attributes", TORCH_BOX(&find_attributes));
}

}  // namespace crf::text
