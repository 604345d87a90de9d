// The operators for streams: sequence boundaries, and a dictionary that grows in place.
#include "core/binding.h"
#include "text/cpu/sequences.h"
#include "text/cpu/strings.h"

namespace crf::text {
namespace {

template <class Element>
std::span<Element> in_place(const Tensor& tensor, const char* name, ScalarType dtype) {
  require(tensor.is_cpu() && tensor.is_contiguous() && tensor.scalar_type() == dtype, name,
          " must be a contiguous CPU tensor of ", dtype);
  return {pointer<Element>(tensor), tensor.numel() * tensor.element_size() / sizeof(Element)};
}

std::string_view text_of(const Tensor& bytes) {
  const auto text = in_place<const char>(bytes, "bytes", ScalarType::Byte);
  return {text.data(), text.size()};
}

// Enters the strings from `first` on in a table that has the ones before.
void enter_strings(Tensor bytes, Tensor offsets, int64_t first, Tensor table) {
  const Strings strings{text_of(bytes),
                        in_place<const int64_t>(offsets, "offsets", ScalarType::Long)};
  const auto slots = in_place<Slot>(table, "table", ScalarType::Int);
  require(0 <= first && first <= strings.size() &&
              strings.size() <= std::numeric_limits<int32_t>::max(),
          "first must be from 0 to the number of strings, which must be under 2^31");
  require(slots.size() == table_size(strings.size()), "table must have ",
          table_size(strings.size()), " slots, got ", slots.size());
  for (int64_t i = first; i < strings.size(); ++i) {
    const uint32_t hash = hash_of(strings[i]);
    slots[probe(slots, strings, strings[i], hash)] = {hash, static_cast<int32_t>(i)};
  }
}

// Marks as int64 [closed sequences + 1, 4].
Tensor sequence_marks(Tensor text) {
  const std::vector<Mark> marks = mark_sequences(text_of(text));
  Tensor result = empty({std::ssize(marks), 4}, ScalarType::Long, text);
  std::ranges::copy(marks, pointer<Mark>(result));
  return result;
}

}  // namespace

CRF_EXPAND(STABLE_TORCH_LIBRARY_FRAGMENT, CRF_NAMESPACE, m) {
  m.def("enter_strings(Tensor bytes, Tensor offsets, int first, Tensor(a!) table) -> ()");
  m.def("sequence_marks(Tensor text) -> Tensor");
}

CRF_LIBRARY_IMPL(CPU, m) {
  m.impl("enter_strings", TORCH_BOX(&enter_strings));
  m.impl("sequence_marks", TORCH_BOX(&sequence_marks));
}

}  // namespace crf::text
