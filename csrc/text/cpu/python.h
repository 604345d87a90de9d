// The little of CPython's stable ABI that reading feature dicts needs. It is looked up in the
// running process, so the library builds without Python's headers and links without Python.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <utility>

namespace crf::text::python {

using Size = std::ptrdiff_t;

// The head of every object, in a build that has the GIL.
struct Object {
  Size references;
  Object* type;
};

// Py_buffer
struct View {
  char* data;
  Object* owner;
  Size bytes, item_size;
  int is_read_only, dimensions;
  const char* format;
  Size *shape, *strides, *suboffsets;
  void* internal;
};

inline constexpr int kWithFormatAndStrides = 0x1c;
inline constexpr unsigned long kStrSubclass = 1ul << 28, kDictSubclass = 1ul << 29;

inline bool is_complete = true;  // whether the process has every name below

template <class Type>
Type* symbol(const char* name) {
  void* const address = dlsym(RTLD_DEFAULT, name);
  is_complete = is_complete && address;
  return reinterpret_cast<Type*>(address);
}

#define CRF_PYTHON(name, ...) inline const auto name = symbol<__VA_ARGS__>(#name)
CRF_PYTHON(PyDict_Type, Object);
CRF_PYTHON(PyFloat_Type, Object);
CRF_PYTHON(PyList_Type, Object);
CRF_PYTHON(PySet_Type, Object);
CRF_PYTHON(PyTuple_Type, Object);
CRF_PYTHON(PyUnicode_Type, Object);
CRF_PYTHON(_Py_FalseStruct, Object);
CRF_PYTHON(_Py_TrueStruct, Object);
CRF_PYTHON(PyExc_ValueError, Object*);
CRF_PYTHON(PyBuffer_Release, void(View*));
CRF_PYTHON(PyByteArray_FromStringAndSize, Object*(const char*, Size));
CRF_PYTHON(PyBytes_AsStringAndSize, int(Object*, char**, Size*));
CRF_PYTHON(PyDict_Next, int(Object*, Size*, Object**, Object**));
CRF_PYTHON(PyErr_Clear, void());
CRF_PYTHON(PyErr_NoMemory, Object*());
CRF_PYTHON(PyErr_Occurred, Object*());
CRF_PYTHON(PyErr_SetString, void(Object*, const char*));
CRF_PYTHON(PyEval_RestoreThread, void(void*));
CRF_PYTHON(PyEval_SaveThread, void*());
CRF_PYTHON(PyFloat_AsDouble, double(Object*));
CRF_PYTHON(PyIter_Next, Object*(Object*));
CRF_PYTHON(PyList_GetItem, Object*(Object*, Size));
CRF_PYTHON(PyList_New, Object*(Size));
CRF_PYTHON(PyList_SetItem, int(Object*, Size, Object*));
CRF_PYTHON(PyList_Size, Size(Object*));
CRF_PYTHON(PyObject_CallFunction, Object*(Object*, const char*, ...));
CRF_PYTHON(PyObject_GetBuffer, int(Object*, View*, int));
CRF_PYTHON(PyObject_GetIter, Object*(Object*));
CRF_PYTHON(PySet_Contains, int(Object*, Object*));
CRF_PYTHON(PyTuple_GetItem, Object*(Object*, Size));
CRF_PYTHON(PyType_GetFlags, unsigned long(Object*));
CRF_PYTHON(PyUnicode_AsUTF8AndSize, const char*(Object*, Size*));
CRF_PYTHON(Py_BuildValue, Object*(const char*, ...));
CRF_PYTHON(Py_DecRef, void(Object*));
CRF_PYTHON(Py_IncRef, void(Object*));
#undef CRF_PYTHON

// Thrown once Python's exception is set.
struct Raised {};

// Owns a reference, or is null where an iterator has ended.
class Reference {
 public:
  explicit Reference(Object* owned) : object_(owned) {
    if (!owned && PyErr_Occurred()) throw Raised{};
  }
  static Reference to(Object* borrowed) {
    Py_IncRef(borrowed);
    return Reference(borrowed);
  }
  Reference(const Reference&) = delete;
  ~Reference() { Py_DecRef(object_); }

  operator Object*() const { return object_; }
  Object* get() const { return object_; }

 private:
  Object* const object_;
};

struct WithoutGil {
  // At the interpreter's exit, taking the GIL back may end the thread by unwinding it.
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(thread); }
  void* const thread = PyEval_SaveThread();
};

}  // namespace crf::text::python
