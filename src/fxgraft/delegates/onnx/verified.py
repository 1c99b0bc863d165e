"""The ops that give PyTorch's result on ONNX Runtime, by the dtypes in which they do.

`benchmarks/offload_sweep.py --write` wrote this file, with torch 2.13.0+cpu and ONNX Runtime 1.32.0.
"""

VERIFIED = {
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64": """
        _chunk_cat _to_copy _unsafe_index.Tensor _unsafe_index_put _unsafe_view add.Tensor addr alias alias_copy all
        all.dim all.dims amax amin any any.dim any.dims block_diag cat channel_shuffle clamp_max.Tensor clamp_min.Tensor
        clone constant_pad_nd copy detach diag_embed embedding empty.memory_format empty_like eq.Scalar eq.Tensor expand
        expand_copy fill.Scalar fill.Tensor flip full full_like gather ge.Scalar ge.Tensor gt.Scalar gt.Tensor heaviside
        index.Tensor index_fill.int_Scalar index_fill.int_Tensor index_put index_select isinf isnan isneginf isposinf
        le.Scalar le.Tensor lift_fresh lift_fresh_copy logical_and logical_not logical_or logical_xor lt.Scalar
        lt.Tensor masked_fill.Scalar masked_fill.Tensor max max.dim maximum min min.dim minimum mul.Tensor nan_to_num
        narrow_copy ne.Scalar ne.Tensor new_empty new_full new_ones new_zeros ones ones_like permute permute_copy
        pixel_shuffle pixel_unshuffle prims::broadcast_in_dim prims::convert_element_type prims::squeeze
        prims::transpose prims::view_of repeat roll rot90 scalar_tensor scatter.src scatter.value scatter_add select.int
        select_scatter sgn sign slice.Tensor slice_scatter split.Tensor split_with_sizes split_with_sizes_copy squeeze
        squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim stack t t_copy take transpose.int transpose_copy.int tril
        triu unbind.int unbind_copy.int unsafe_split.Tensor unsafe_split_with_sizes unsqueeze unsqueeze_copy view
        view_copy where.self zero zeros zeros_like
    """,
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64": """
        eye
    """,
    "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64": """
        abs add.Scalar arange arange.start arange.start_step ceil clamp clamp.Tensor clamp_max clamp_min cumsum
        div.Scalar_mode div.Tensor_mode floor fmod.Scalar hardtanh isin.Tensor_Tensor linalg_cross mul.Scalar neg
        pow.Tensor_Scalar reflection_pad1d reflection_pad2d reflection_pad3d relu remainder.Scalar replication_pad1d
        replication_pad2d replication_pad3d round rsub.Scalar rsub.Tensor sub.Scalar sub.Tensor sum trunc vdot
    """,
    "bool uint8 int8 int16 int32 int64 float32 float64": """
        aminmax
    """,
    "uint8 int8 int16 int32 int64 float16 float32 float64": """
        bmm dot mm mv
    """,
    "bool uint8 int8 int16 int32 int64": """
        bitwise_and.Scalar bitwise_and.Tensor bitwise_not bitwise_or.Scalar bitwise_or.Tensor bitwise_xor.Scalar
        bitwise_xor.Tensor
    """,
    "int32 int64 float16 bfloat16 float32 float64": """
        bucketize.Tensor sum.dim_IntList
    """,
    "int64 float16 bfloat16 float32 float64": """
        argmax argmin count_nonzero count_nonzero.dim_IntList nansum prims::sum
    """,
    "uint8 float16 bfloat16 float32 float64": """
        _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_nearest1d
        upsample_nearest2d upsample_nearest3d
    """,
    "uint8 int8 int16 int32 int64": """
        addcmul floor_divide floor_divide.Scalar prims::iota
    """,
    "float16 bfloat16 float32 float64": """
        _log_softmax _native_batch_norm_legit_no_training _prelu_kernel _prelu_kernel_backward _safe_softmax _softmax
        addcdiv addmm addmv baddbmm binary_cross_entropy_with_logits celu deg2rad div.Scalar div.Tensor elu exp exp2
        expm1 fmod.Tensor frac gelu glu hardshrink hardsigmoid hardswish huber_loss leaky_relu leaky_relu_backward
        linalg_vector_norm log log10 log1p log2 log_sigmoid_backward log_sigmoid_forward max_pool2d_with_indices
        max_pool2d_with_indices_backward max_pool3d_with_indices mean mean.dim mish mish_backward mse_loss_backward
        native_group_norm native_group_norm_backward native_layer_norm norm.ScalarOpt_dim pow.Scalar pow.Tensor_Tensor
        rad2deg reciprocal remainder.Scalar_Tensor remainder.Tensor renorm rms_norm rsqrt scaled_dot_product_attention
        select_backward sigmoid silu slice_backward smooth_l1_loss softplus softplus_backward softshrink special_entr
        sqrt std.correction tanh threshold threshold_backward unfold_backward var.correction
    """,
    "bfloat16 float32 float64": """
        rrelu_with_noise_backward sigmoid_backward
    """,
    "float16 bfloat16 float32": """
        _adaptive_avg_pool2d acos acosh asin asinh atan atanh avg_pool2d convolution cos cosh sin sinh tan
    """,
    "float32 float64": """
        _euclidean_dist _scaled_dot_product_flash_attention_for_cpu glu_backward huber_loss_backward logit
        logspace.Scalar_Tensor logsumexp mse_loss nll_loss2d_forward silu_backward soft_margin_loss special_xlog1py
        tanh_backward xlogy.Tensor
    """,
    "float32": """
        avg_pool3d col2im erf im2col
    """,
    "float64": """
        linspace
    """,
}
