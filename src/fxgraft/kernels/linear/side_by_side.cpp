// Two or three linear layers on one x, in one go. The result is flat, and holds theirs one after another.
//
// A layer with scales is int8, as for int8_linear. Either all have them or none.

const bool has_side_by_side = define(
    "side_by_side",
    "side_by_side(Tensor x, Tensor packed0, Tensor? scales0, Tensor? bias0, int outputs0, Tensor packed1, Tensor? scales1, "
    "Tensor? bias1, int outputs1, Tensor? packed2, Tensor? scales2, Tensor? bias2, int outputs2) -> Tensor",
    [](uint64_t* stack, uint64_t, uint64_t) {
      const Tensor x(stack[0]);
      const Tensor given[3][3] = {{Tensor(stack[1]), Tensor(stack[2], true), Tensor(stack[3], true)},
                                  {Tensor(stack[5]), Tensor(stack[6], true), Tensor(stack[7], true)},
                                  {Tensor(stack[9], true), Tensor(stack[10], true), Tensor(stack[11], true)}};
      Packed layers[3];
      const int count = given[2][0].handle ? 3 : 2;
      int64_t rows = 0, size = 0;
      for (int at = 0; at < count; ++at) {
        const auto& [packed, scales, bias] = given[at];
        require(!scales.handle == !given[0][1].handle, "Layers that run side by side must be of one kind");
        layers[at] = scales.handle ? quantised(packed, scales, bias) : packed_in(packed, stack[4 + 4 * at], bias);
        rows = rows_of(x, bias, layers[at].outputs, layers[at].depth);
        size += rows * layers[at].outputs;
      }
      multiply_packed(x, rows, layers, count, result<Element>(stack, &size, 1, kDtype));
    });
