// Python's feature dicts to numbered attributes. crf_torch/sklearn/features.py is the reference.
//
// Only the usual types are read here. Any other token goes to the reference, which spells out its
// attributes or raises the error.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>
#include <string>
#include <unordered_map>

#include "text/cpu/python.h"
#include "text/cpu/strings.h"

namespace crf::text::python {

// Entries of a token, and tokens of a sequence, lie end to end.
struct Features {
  std::vector<int32_t> attributes;
  std::vector<float> values;
  std::vector<int64_t> token_offsets{0}, sequence_offsets{0};

  // Unknown attributes and values of 0 add nothing to a score.
  void drop_idle_entries() {
    int64_t kept = 0, entry = 0;
    for (int64_t& end : token_offsets) {
      for (; entry < end; ++entry) {
        attributes[kept] = attributes[entry];
        values[kept] = values[entry];
        kept += (attributes[kept] != kAbsent) & (values[kept] != 0);
      }
      end = kept;
    }
    attributes.resize(kept);
    values.resize(kept);
  }
};

// What the reference lends to the walker.
struct Reading {
  Object* spell;         // (token, sequence, position) -> [(name in UTF-8, value), ...]
  Object* number_types;  // a frozenset of those that become floats without running Python code
  Object* array_type;
};

template <class Dictionary>
class Walker {
  static constexpr bool kGrows = std::is_same_v<Dictionary, GrowingDictionary>;

 public:
  Walker(Dictionary& dictionary, Reading reading) : dictionary_(dictionary), reading_(reading) {}

  // `sequences` is an iterator of lists.
  Features walk(Object* sequences) && {
    while (const Reference sequence{PyIter_Next(sequences)}) {
      for (Size t = 0; t < PyList_Size(sequence); ++t) {
        add_token(Reference::to(PyList_GetItem(sequence, t)), t);
        found_.token_offsets.push_back(std::ssize(found_.values));
        if (waiting_.size() >= kMostWaiting) look_up();
      }
      if (PyErr_Occurred()) throw Raised{};
      found_.sequence_offsets.push_back(std::ssize(found_.token_offsets) - 1);
    }
    look_up();
    if constexpr (!kGrows) found_.drop_idle_entries();
    return std::move(found_);
  }

 private:
  static constexpr size_t kMostWaiting = 96;
  static constexpr int kDeepest = 8;

  // A name in `names_` whose number isn't known yet.
  struct Waiting {
    size_t begin, end;
    uint32_t hash;
  };

  void add_token(Object* token, Size position) {
    const size_t entries = found_.values.size();
    if (add_collection(token, {}, 0)) return;
    PyErr_Clear();
    look_up();
    found_.attributes.resize(entries);
    found_.values.resize(entries);
    const Size sequence = std::ssize(found_.sequence_offsets) - 1;
    const Reference pairs(PyObject_CallFunction(reading_.spell, "Onn", token, sequence, position));
    for (Size n = 0; n < PyList_Size(pairs); ++n) {
      Object* const pair = PyList_GetItem(pairs, n);
      char* name;
      Size size;
      if (PyBytes_AsStringAndSize(PyTuple_GetItem(pair, 0), &name, &size)) throw Raised{};
      add(PyFloat_AsDouble(PyTuple_GetItem(pair, 1)), std::string_view(name, size));
    }
  }

  // This and the next four give false for what they leave to the reference.
  bool add_collection(Object* collection, std::string_view prefix, int depth) {
    Object* const type = collection->type;
    if (type == PyDict_Type || PyType_GetFlags(type) & kDictSubclass) {
      Object *key, *value;
      for (Size at = 0; PyDict_Next(collection, &at, &key, &value);) {
        std::string_view name;
        if (!read_name(key, name) || !add_value(prefix, name, value, depth)) return false;
      }
      return true;
    }
    if (type != PyList_Type && type != PyTuple_Type && type != PySet_Type) return false;
    const Reference items(PyObject_GetIter(collection));
    while (const Reference item{PyIter_Next(items)}) {
      std::string_view name;
      if (!read_name(item, name)) return false;
      add(1, prefix, name);
    }
    return true;
  }

  bool add_value(std::string_view prefix, std::string_view name, Object* value, int depth) {
    if (value == _Py_FalseStruct || value == _Py_TrueStruct) {
      if (kGrows || value == _Py_TrueStruct) add(value == _Py_TrueStruct, prefix, name);
      return true;
    }
    if (value->type == PyFloat_Type) return add_number(prefix, name, value);
    if (std::string_view text; read_text(value, text)) {
      add(1, prefix, name, std::string_view(":"), text);
      return true;
    }
    if (PyErr_Occurred()) return false;
    if (PySet_Contains(reading_.number_types, value->type) == 1) {
      return add_number(prefix, name, value);
    }
    if (PyErr_Occurred() || depth == kDeepest) return false;
    const std::string longer = std::string(prefix).append(name).append(":");
    if (value->type == reading_.array_type) return add_vector(longer, value);
    return add_collection(Reference::to(value), longer, depth + 1);
  }

  bool add_number(std::string_view prefix, std::string_view name, Object* number) {
    const double value = PyFloat_AsDouble(number);
    if (!(std::abs(value) <= FLT_MAX) || (value == -1 && PyErr_Occurred())) return false;
    add(value, prefix, name);
    return true;
  }

  bool add_vector(const std::string& prefix, Object* array) {
    struct Held : View {
      ~Held() { PyBuffer_Release(this); }
    } view{};
    if (PyObject_GetBuffer(array, &view, kWithFormatAndStrides) || view.dimensions != 1) {
      return false;
    }
    const std::string_view format = view.format;
    if (format == "f") return add_elements<float>(prefix, view);
    if (format == "d") return add_elements<double>(prefix, view);
    if (format == "?" || format == "B") return add_elements<uint8_t>(prefix, view);
    if (format == "i") return add_elements<int>(prefix, view);
    return format == "l" && add_elements<long>(prefix, view);
  }

  // A vector's names are looked up once, and not for each token.
  template <class Element>
  bool add_elements(const std::string& prefix, const View& view) {
    look_up();
    const size_t size = view.shape[0];
    std::vector<int32_t>& numbers = vectors_[prefix];
    while (numbers.size() < size) {
      const std::string name = prefix + std::to_string(numbers.size());
      numbers.push_back(dictionary_.number(name, hash_of(name)));
    }
    found_.attributes.insert(found_.attributes.end(), numbers.begin(), numbers.begin() + size);
    for (Size n = 0; n < Size(size); ++n) {
      Element element;
      std::memcpy(&element, view.data + n * view.strides[0], sizeof(Element));
      if (!(std::abs(double(element)) <= FLT_MAX)) return false;
      found_.values.push_back(double(element));
    }
    return true;
  }

  static bool read_text(Object* object, std::string_view& text) {
    Object* const type = object->type;
    if (type != PyUnicode_Type && !(PyType_GetFlags(type) & kStrSubclass)) return false;
    Size size;
    const char* const data = PyUnicode_AsUTF8AndSize(object, &size);
    if (data) text = {data, size_t(size)};
    return data;
  }

  static bool read_name(Object* object, std::string_view& name) {
    return read_text(object, name) && !name.empty();
  }

  // An entry whose name is these pieces.
  template <class... Pieces>
  void add(float value, Pieces... pieces) {
    const size_t begin = used_, end = begin + (pieces.size() + ...);
    if (end > names_.size()) names_.resize(2 * end);
    char* next = names_.data() + begin;
    ((next = std::ranges::copy(pieces, next).out), ...);
    waiting_.push_back({begin, end, 0});
    found_.values.push_back(value);
    used_ = end;
  }

  // In three passes, so that the loads of many names overlap.
  void look_up() {
    const auto name = [&](const Waiting& each) {
      return std::string_view(names_.data() + each.begin, each.end - each.begin);
    };
    for (Waiting& each : waiting_) {
      each.hash = hash_of(name(each));
      __builtin_prefetch(&home_slot(dictionary_.table(), each.hash));
    }
    for (const Waiting& each : waiting_) prefetch_candidate(dictionary_, each.hash);
    for (const Waiting& each : waiting_) {
      found_.attributes.push_back(dictionary_.number(name(each), each.hash));
    }
    waiting_.clear();
    used_ = 0;
  }

  Dictionary& dictionary_;
  const Reading reading_;
  Features found_;
  std::vector<char> names_;
  size_t used_ = 0;
  std::vector<Waiting> waiting_;
  std::unordered_map<std::string, std::vector<int32_t>> vectors_;  // each prefix's numbers
};

}  // namespace crf::text::python
