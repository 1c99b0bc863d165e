// A linear layer on int8 weights in panels, with a scale for each output.

inline Packed quantised(const Tensor& packed, const Tensor& scales, const Tensor& bias) {
  require(packed.is(aoti_torch_dtype_int8(), 4) && packed.is_contiguous() && packed.sizes[2] == kPanel &&
              packed.sizes[3] == 4 && scales.is(aoti_torch_dtype_float32(), 1) && scales.is_contiguous() &&
              scales.sizes[0] <= packed.sizes[0] * kPanel,
          "The weight and its scales are not what quantise gave");
  return {packed.as<uint32_t>(), 4, scales.sizes[0], packed.sizes[1] * 4, scales.as<float>(), bias.as<Element>()};
}

const bool has_int8_linear =
    define("int8_linear", "int8_linear(Tensor x, Tensor packed, Tensor scales, Tensor? bias) -> Tensor",
           [](uint64_t* stack, uint64_t, uint64_t) {
             const Tensor x(stack[0]), packed(stack[1]), scales(stack[2]), bias(stack[3], true);
             run_packed(stack, x, quantised(packed, scales, bias), bias);
           });
