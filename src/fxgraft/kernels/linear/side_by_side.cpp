// Two or three linear layers on one x, in one go.
//
// A layer with scales is int8, as for int8_linear. Either all have them or none.

template <int Count>
void side_by_side(uint64_t* stack, uint64_t, uint64_t) {
  const auto third = [&](int at) { return Count == 3 ? stack[9 + at] : 0; };
  const Tensor x(stack[0]);
  const Tensor given[3][3] = {{Tensor(stack[1]), Tensor(stack[2], true), Tensor(stack[3], true)},
                              {Tensor(stack[5]), Tensor(stack[6], true), Tensor(stack[7], true)},
                              {Tensor(third(0)), Tensor(third(1), true), Tensor(third(2), true)}};
  Packed layers[Count];
  Element* results[Count];
  int64_t rows;
  for (int at = 0; at < Count; ++at) {
    const auto& [packed, scales, bias] = given[at];
    require(!scales.handle == !given[0][1].handle, "Layers that run side by side must be of one kind");
    layers[at] = scales.handle ? quantised(packed, scales, bias) : packed_in(packed, stack[4 + 4 * at], bias);
    rows = rows_of(x, bias, layers[at].outputs, layers[at].depth);
  }
  for (int at = 0; at < Count; ++at) results[at] = result_of(stack + at, x, layers[at].outputs);
  multiply_packed(x, rows, layers, Count, results);
}

#define LAYER(n) ", Tensor packed" #n ", Tensor? scales" #n ", Tensor? bias" #n ", int outputs" #n
const bool has_side_by_side =
    define("two_linears", "two_linears(Tensor x" LAYER(0) LAYER(1) ") -> (Tensor, Tensor)", side_by_side<2>) &&
    define("three_linears", "three_linears(Tensor x" LAYER(0) LAYER(1) LAYER(2) ") -> (Tensor, Tensor, Tensor)",
           side_by_side<3>);
