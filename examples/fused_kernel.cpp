// SwiGLU, silu(gate) * up, in one pass over memory. Built and used by fused_kernel.py.

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/cpu/vec/functional.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>

namespace {

constexpr int64_t kElementsPerTask = 8192;

// Rows may lie any distance apart, as the halves of a fused projection do. Only a strided row is copied.
at::Tensor as_rows(const at::Tensor& tensor, int64_t width) {
  const at::Tensor rows = tensor.reshape({-1, width});
  return rows.stride(1) == 1 ? rows : rows.contiguous();
}

template <typename T>
void swiglu_rows(const at::Tensor& gate, const at::Tensor& up, T* out) {
  using Vec = at::vec::Vectorized<float>;  // map2 widens bfloat16 and float16 to this, and rounds once.
  const auto fused = [](Vec g, Vec u) { return g / (Vec(1) + g.neg().exp()) * u; };
  const T* gates = gate.const_data_ptr<T>();
  const T* ups = up.const_data_ptr<T>();
  const int64_t width = gate.size(1);
  at::parallel_for(0, gate.size(0), std::max<int64_t>(1, kElementsPerTask / width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      at::vec::map2<T>(fused, out + row * width, gates + row * gate.stride(0), ups + row * up.stride(0), width);
    }
  });
}

at::Tensor swiglu(const at::Tensor& gate, const at::Tensor& up) {
  TORCH_CHECK(gate.sizes() == up.sizes() && gate.dtype() == up.dtype(), "gate and up must agree in shape and dtype");
  at::Tensor out = at::empty(gate.sizes(), gate.options());
  if (out.numel() == 0) return out;
  const int64_t width = gate.dim() == 0 ? 1 : gate.size(-1);
  const auto run = [&](auto* data) { swiglu_rows(as_rows(gate, width), as_rows(up, width), data); };
  switch (gate.scalar_type()) {
    case at::kFloat: run(out.mutable_data_ptr<float>()); break;
    case at::kBFloat16: run(out.mutable_data_ptr<at::BFloat16>()); break;
    case at::kHalf: run(out.mutable_data_ptr<at::Half>()); break;
    default: TORCH_CHECK(false, "swiglu has no kernel for ", gate.scalar_type());
  }
  return out;
}

}  // namespace

TORCH_LIBRARY(fused_kernel, library) { library.def("swiglu", &swiglu); }
