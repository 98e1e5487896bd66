// Between Python's buffers and spans of bytes.
#pragma once

#include "python/bindings.hpp"

namespace zch::python {

using Bytes = std::span<const std::byte>;

// The bytes of a contiguous array of any dtype.
class BufferView {
 public:
  explicit BufferView(nb::handle array, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(array.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  BufferView(const BufferView&) = delete;
  ~BufferView() { PyBuffer_Release(&view_); }

  std::span<std::byte> bytes() const {
    return {static_cast<std::byte*>(view_.buf), static_cast<size_t>(view_.len)};
  }

 private:
  Py_buffer view_;
};

}  // namespace zch::python
