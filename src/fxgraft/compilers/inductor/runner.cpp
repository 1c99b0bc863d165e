// Runs a plan of steps without Python: allocations, views, Inductor's kernels and C++ ops. plans.py gives the format.
// It follows the kernels' abi.cpp.

#include <Python.h>

namespace at {
class TensorBase;
}
PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace {

enum Step { kEnd, kEmpty, kScratch, kView, kKernel, kOp, kCheck, kFree };
enum Argument { kNumber, kRead, kWritten, kTensor, kOptionalTensor };

struct WrongLayout {
  const char* message;
};

void check(AOTITorchError error) {
  const auto what = torch_exception_get_what_without_backtrace;
  if (error) throw Error(what ? what() : "A step of a compiled piece failed, as torch has logged");
}

// An at::Tensor is one pointer, and a handle is its address. So an input is borrowed by pointing at `borrowed`.
struct Slot {
  AtenTensorHandle handle;
  void* borrowed;
  uint64_t scratch, item_size;  // Where there is no tensor.

  void free() {
    if (handle && !borrowed) aoti_torch_delete_tensor_object(handle);
    handle = nullptr;
  }

  // A pointer that is only read through leaves the copy-on-write flag up, by which a prepared weight counts as
  // unchanged.
  uint64_t address(bool is_written, int64_t offset) const {
    if (scratch) return scratch + offset * item_size;
    void* data;
    check(is_written ? aoti_torch_get_data_ptr(handle, &data) : torch_get_const_data_ptr(handle, (const void**)&data));
    int32_t dtype;
    if (offset) aoti_torch_get_dtype(handle, &dtype), offset *= aoti_torch_dtype_element_size(dtype);
    return reinterpret_cast<uint64_t>(data) + offset;
  }

  uint64_t shared() const {
    AtenTensorHandle copy;
    check(aoti_torch_new_tensor_handle(handle, &copy));
    return reinterpret_cast<uint64_t>(copy);
  }

  bool has_layout(int64_t rank, const int64_t* wanted) const {
    int64_t own_rank, count, *sizes, *strides;
    check(aoti_torch_get_dim(handle, &own_rank) || aoti_torch_get_numel(handle, &count));
    check(aoti_torch_get_sizes(handle, &sizes) || aoti_torch_get_strides(handle, &strides));
    bool holds = own_rank == rank;
    for (int at = 0; holds && at < rank; ++at) {
      holds = sizes[at] == wanted[at] && (!count || sizes[at] < 2 || strides[at] == wanted[rank + at]);
    }
    return holds;
  }
};

// Puts a call's arguments on the stack, and returns what follows them.
const int64_t* push(const int64_t* at, const Slot* slots, uint64_t* stack) {
  for (int64_t count = *at++; count--; at += 3) {
    if (at[0] == kNumber) *stack++ = at[2];
    else if (at[0] == kTensor) *stack++ = slots[at[1]].shared();
    else if (at[0] == kOptionalTensor) *stack++ = reinterpret_cast<uint64_t>(new uint64_t(slots[at[1]].shared()));
    else *stack++ = slots[at[1]].address(at[0] == kWritten, at[2]);
  }
  return at;
}

// Ops run so. Inductor's kernels need the GIL, as they share one global by which they report a division by zero.
struct WithoutGil {
  PyThreadState* const state = PyEval_SaveThread();
  ~WithoutGil() { PyEval_RestoreThread(state); }
};

// Returns what follows the steps.
const int64_t* execute(const int64_t* at, Slot* slots, uint64_t* stack) {
  // Small buffers that only kernels see lie here, as the allocator is slow once a matmul has emptied the cache.
  alignas(64) char memory[16 << 10];
  for (uint64_t used = 0;;) {
    const int64_t step = *at++, *own = at;
    if (step == kEnd) return at;
    if (step == kEmpty || step == kScratch) {
      const int64_t rank = own[2], *sizes = own + 3;
      const uint64_t item_size = aoti_torch_dtype_element_size(own[1]);
      uint64_t span = 1;
      for (int n = 0; n < rank; ++n) span += sizes[n] ? (sizes[n] - 1) * sizes[rank + n] : 0;
      if (step == kScratch && span <= (sizeof memory - used) / item_size) {
        slots[own[0]] = {nullptr, nullptr, reinterpret_cast<uint64_t>(memory + used), item_size};
        used += (span * item_size + 63) / 64 * 64;
      } else {
        slots[own[0]].handle = empty_strided(rank, sizes, sizes + rank, own[1]);
      }
      at = sizes + 2 * rank;
    } else if (step == kView) {
      const int64_t rank = own[3], *sizes = own + 4;
      check(aoti_torch__reinterpret_tensor(slots[own[1]].handle, rank, sizes, sizes + rank, own[2],
                                           &slots[own[0]].handle));
      at = sizes + 2 * rank;
    } else if (step == kKernel) {
      at = push(own + 1, slots, stack);
      reinterpret_cast<void (*)(const uint64_t*)>(own[0])(stack);
    } else if (step == kOp) {
      at = push(own + 2, slots, stack);
      const WithoutGil released;
      check(aoti_torch_call_dispatcher(reinterpret_cast<const char*>(own[0]), reinterpret_cast<const char*>(own[1]),
                                       stack));
      for (int64_t count = *at++, n = 0; n < count; ++n)
        slots[*at++].handle = reinterpret_cast<AtenTensorHandle>(stack[n]);
    } else if (step == kCheck) {
      if (!slots[own[0]].has_layout(own[2], own + 3)) throw WrongLayout{reinterpret_cast<const char*>(own[1])};
      at = own + 3 + 2 * own[2];
    } else {
      slots[*at++].free();
    }
  }
}

// The memory of one run: a copy of the plan, the slots and the stack.
struct Frame {
  const int64_t length, count;
  int64_t* const words;
  Slot* const slots = reinterpret_cast<Slot*>(words + length);
  uint64_t* const stack = reinterpret_cast<uint64_t*>(slots + count);

  Frame(const int64_t* plan, int64_t length)
      : length(length), count(plan[0]), words(new int64_t[length + count * sizeof(Slot) / 8 + plan[1]]()) {
    memcpy(words, plan, length * 8);
  }
  ~Frame() {
    for (int64_t at = 0; at < count; ++at) slots[at].free();
    delete[] words;
  }
};

PyObject* impl_name;

PyObject* run_frame(Frame& frame, PyObject* const* args) {
  const int64_t* at = frame.words + 2;
  for (int64_t count = *at++; count--; at += 2) {
    PyObject* address = PyObject_GetAttr(args[at[1]], impl_name);
    if (!address) return nullptr;
    Slot& slot = frame.slots[at[0]];
    slot = {reinterpret_cast<AtenTensorHandle>(&slot.borrowed), PyLong_AsVoidPtr(address)};
    Py_DECREF(address);
  }
  for (int64_t count = *at++; count--; at += 3) {
    if (at[2]) {
      const double number = PyFloat_AsDouble(args[at[1]]);
      memcpy(frame.words + at[0], &number, 8);
    } else {
      frame.words[at[0]] = PyLong_AsLongLong(args[at[1]]);
    }
  }
  if (PyErr_Occurred()) return nullptr;
  at = execute(at, frame.slots, frame.stack);
  PyObject* results = PyTuple_New(*at++);
  for (Py_ssize_t n = 0; results && n < PyTuple_GET_SIZE(results); ++n) {
    PyObject* tensor = THPVariable_Wrap(*reinterpret_cast<const at::TensorBase*>(frame.slots[at[n]].handle));
    if (tensor) PyTuple_SET_ITEM(results, n, tensor);
    else Py_CLEAR(results);
  }
  return results;
}

PyObject* run(PyObject*, PyObject* const* args, Py_ssize_t) {
  try {
    Frame frame(reinterpret_cast<const int64_t*>(PyBytes_AS_STRING(args[0])), PyBytes_GET_SIZE(args[0]) / 8);
    return run_frame(frame, args + 1);
  } catch (const WrongLayout& wrong) {
    PyErr_SetString(PyExc_AssertionError, wrong.message);
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef methods[] = {{"run", reinterpret_cast<PyCFunction>(run), METH_FASTCALL, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "runner", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_runner() {
  impl_name = PyUnicode_InternFromString("_cdata");
  PyObject* module = PyModule_Create(&definition);
#define DTYPE(name) PyModule_AddIntConstant(module, #name, aoti_torch_dtype_##name())
  DTYPE(float32), DTYPE(float64), DTYPE(float16), DTYPE(bfloat16), DTYPE(bool);
  DTYPE(int8), DTYPE(uint8), DTYPE(int16), DTYPE(int32), DTYPE(int64);
  return module;
}
