// The walker of feature dicts. It reads Python's objects, so it is no operator: an operator gives
// its address, and crf_torch/sklearn/walker.py calls that with the GIL held.
#include "text/cpu/features.h"

#include "core/binding.h"

namespace crf::text::python {
namespace {

// The arrays of a dictionary and of its hash table.
struct Known {
  const char* bytes;
  const int64_t* offsets;
  const Slot* table;
  size_t byte_count, offset_count, slot_count;
};

template <class Range>
Reference to_bytearray(const Range& range) {
  const auto bytes = std::as_bytes(std::span(range));
  return Reference(
      PyByteArray_FromStringAndSize(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
}

// Bytearrays: attributes, token_offsets, sequence_offsets, values (empty if all are 1), and the
// bytes and offsets of the names.
Object* to_tuple(Features found, Strings names) {
  if (std::ranges::all_of(found.values, [](float value) { return value == 1; })) found.values = {};
  return Py_BuildValue("OOOOOO", to_bytearray(found.attributes).get(),
                       to_bytearray(found.token_offsets).get(),
                       to_bytearray(found.sequence_offsets).get(), to_bytearray(found.values).get(),
                       to_bytearray(names.bytes).get(), to_bytearray(names.offsets).get());
}

// Without `known`, it numbers the attributes afresh and gives their names.
Object* walk(Object* sequences, Object* spell, Object* number_types, Object* array_type,
             const Known* known) {
  const Reading reading{spell, number_types, array_type};
  try {
    if (known) {
      FixedDictionary dictionary(
          {{known->bytes, known->byte_count}, {known->offsets, known->offset_count}},
          {known->table, known->slot_count});
      return to_tuple(Walker(dictionary, reading).walk(sequences), {});
    }
    GrowingDictionary dictionary;
    Features found = Walker(dictionary, reading).walk(sequences);
    return to_tuple(std::move(found), dictionary.strings());
  } catch (const Raised&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(*PyExc_ValueError, error.what());
  }
  return nullptr;
}

// 0 if the process isn't a CPython that shows its functions.
int64_t walker_address() { return is_complete ? reinterpret_cast<int64_t>(&walk) : 0; }

}  // namespace

CRF_EXPAND(STABLE_TORCH_LIBRARY_FRAGMENT, CRF_NAMESPACE, m) { m.def("walker_address() -> int"); }

CRF_LIBRARY_IMPL(CompositeExplicitAutograd, m) {
  m.impl("walker_address", TORCH_BOX(&walker_address));
}

}  // namespace crf::text::python
