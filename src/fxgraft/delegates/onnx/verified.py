"""The ops that give PyTorch's result on ONNX Runtime, by the dtypes in which they do.

`benchmarks/offload_sweep.py --write` wrote this file, with torch 2.13.0+cpu and ONNX Runtime 1.32.0.
"""

VERIFIED = {
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64": """
        aten._chunk_cat.default aten._to_copy.default aten._unsafe_index.Tensor aten._unsafe_index_put.default
        aten._unsafe_view.default aten.add.Tensor aten.addr.default aten.alias.default aten.alias_copy.default
        aten.all.default aten.all.dim aten.all.dims aten.amax.default aten.amin.default aten.any.default aten.any.dim
        aten.any.dims aten.block_diag.default aten.cat.default aten.channel_shuffle.default aten.clamp_max.Tensor
        aten.clamp_min.Tensor aten.clone.default aten.constant_pad_nd.default aten.copy.default aten.detach.default
        aten.diag_embed.default aten.embedding.default aten.empty.memory_format aten.empty_like.default aten.eq.Scalar
        aten.eq.Tensor aten.expand.default aten.expand_copy.default aten.fill.Scalar aten.fill.Tensor aten.flip.default
        aten.full.default aten.full_like.default aten.gather.default aten.ge.Scalar aten.ge.Tensor aten.gt.Scalar
        aten.gt.Tensor aten.heaviside.default aten.index.Tensor aten.index_fill.int_Scalar aten.index_fill.int_Tensor
        aten.index_put.default aten.index_select.default aten.isinf.default aten.isnan.default aten.isneginf.default
        aten.isposinf.default aten.le.Scalar aten.le.Tensor aten.lift_fresh.default aten.lift_fresh_copy.default
        aten.logical_and.default aten.logical_not.default aten.logical_or.default aten.logical_xor.default
        aten.lt.Scalar aten.lt.Tensor aten.masked_fill.Scalar aten.masked_fill.Tensor aten.max.default aten.max.dim
        aten.maximum.default aten.min.default aten.min.dim aten.minimum.default aten.mul.Tensor aten.nan_to_num.default
        aten.narrow_copy.default aten.ne.Scalar aten.ne.Tensor aten.new_empty.default aten.new_full.default
        aten.new_ones.default aten.new_zeros.default aten.ones.default aten.ones_like.default aten.permute.default
        aten.permute_copy.default aten.pixel_shuffle.default aten.pixel_unshuffle.default aten.repeat.default
        aten.roll.default aten.rot90.default aten.scalar_tensor.default aten.scatter.src aten.scatter.value
        aten.scatter_add.default aten.select.int aten.select_scatter.default aten.sgn.default aten.sign.default
        aten.slice.Tensor aten.slice_scatter.default aten.split.Tensor aten.split_with_sizes.default
        aten.split_with_sizes_copy.default aten.squeeze.default aten.squeeze.dim aten.squeeze.dims
        aten.squeeze_copy.default aten.squeeze_copy.dim aten.stack.default aten.t.default aten.t_copy.default
        aten.take.default aten.transpose.int aten.transpose_copy.int aten.tril.default aten.triu.default aten.unbind.int
        aten.unbind_copy.int aten.unsafe_split.Tensor aten.unsafe_split_with_sizes.default aten.unsqueeze.default
        aten.unsqueeze_copy.default aten.view.default aten.view_copy.default aten.where.self aten.zero.default
        aten.zeros.default aten.zeros_like.default prims.broadcast_in_dim.default prims.convert_element_type.default
        prims.squeeze.default prims.transpose.default prims.view_of.default
    """,
    "bool uint8 int8 int16 int32 int64 float16 bfloat16 float64": """
        aten.eye.default
    """,
    "uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64": """
        aten.abs.default aten.add.Scalar aten.arange.default aten.arange.start aten.arange.start_step aten.ceil.default
        aten.clamp.Tensor aten.clamp.default aten.clamp_max.default aten.clamp_min.default aten.cumsum.default
        aten.div.Scalar_mode aten.div.Tensor_mode aten.floor.default aten.fmod.Scalar aten.hardtanh.default
        aten.isin.Tensor_Tensor aten.linalg_cross.default aten.mul.Scalar aten.neg.default aten.pow.Tensor_Scalar
        aten.reflection_pad1d.default aten.reflection_pad2d.default aten.reflection_pad3d.default aten.relu.default
        aten.remainder.Scalar aten.replication_pad1d.default aten.replication_pad2d.default
        aten.replication_pad3d.default aten.round.default aten.rsub.Scalar aten.rsub.Tensor aten.sub.Scalar
        aten.sub.Tensor aten.sum.default aten.trunc.default aten.vdot.default
    """,
    "bool uint8 int8 int16 int32 int64 float32 float64": """
        aten.aminmax.default
    """,
    "uint8 int8 int16 int32 int64 float16 float32 float64": """
        aten.bmm.default aten.dot.default aten.mm.default aten.mv.default
    """,
    "bool uint8 int8 int16 int32 int64": """
        aten.bitwise_and.Scalar aten.bitwise_and.Tensor aten.bitwise_not.default aten.bitwise_or.Scalar
        aten.bitwise_or.Tensor aten.bitwise_xor.Scalar aten.bitwise_xor.Tensor
    """,
    "int32 int64 float16 bfloat16 float32 float64": """
        aten.bucketize.Tensor aten.sum.dim_IntList
    """,
    "int64 float16 bfloat16 float32 float64": """
        aten.argmax.default aten.argmin.default aten.count_nonzero.default aten.count_nonzero.dim_IntList
        aten.nansum.default prims.sum.default
    """,
    "uint8 float16 bfloat16 float32 float64": """
        aten._upsample_nearest_exact1d.default aten._upsample_nearest_exact2d.default
        aten._upsample_nearest_exact3d.default aten.upsample_nearest1d.default aten.upsample_nearest2d.default
        aten.upsample_nearest3d.default
    """,
    "uint8 int8 int16 int32 int64": """
        aten.addcmul.default aten.floor_divide.Scalar aten.floor_divide.default prims.iota.default
    """,
    "float16 bfloat16 float32 float64": """
        aten._log_softmax.default aten._native_batch_norm_legit_no_training.default aten._prelu_kernel.default
        aten._prelu_kernel_backward.default aten._safe_softmax.default aten._softmax.default aten.addcdiv.default
        aten.addmm.default aten.addmv.default aten.baddbmm.default aten.binary_cross_entropy_with_logits.default
        aten.celu.default aten.deg2rad.default aten.div.Scalar aten.div.Tensor aten.elu.default aten.exp.default
        aten.exp2.default aten.expm1.default aten.fmod.Tensor aten.frac.default aten.gelu.default aten.glu.default
        aten.hardshrink.default aten.hardsigmoid.default aten.hardswish.default aten.huber_loss.default
        aten.leaky_relu.default aten.leaky_relu_backward.default aten.linalg_vector_norm.default aten.log.default
        aten.log10.default aten.log1p.default aten.log2.default aten.log_sigmoid_backward.default
        aten.log_sigmoid_forward.default aten.max_pool2d_with_indices.default
        aten.max_pool2d_with_indices_backward.default aten.max_pool3d_with_indices.default aten.mean.default
        aten.mean.dim aten.mish.default aten.mish_backward.default aten.mse_loss_backward.default
        aten.native_group_norm.default aten.native_group_norm_backward.default aten.native_layer_norm.default
        aten.norm.ScalarOpt_dim aten.pow.Scalar aten.pow.Tensor_Tensor aten.rad2deg.default aten.reciprocal.default
        aten.remainder.Scalar_Tensor aten.remainder.Tensor aten.renorm.default aten.rms_norm.default aten.rsqrt.default
        aten.scaled_dot_product_attention.default aten.select_backward.default aten.sigmoid.default aten.silu.default
        aten.slice_backward.default aten.smooth_l1_loss.default aten.softplus.default aten.softplus_backward.default
        aten.softshrink.default aten.special_entr.default aten.sqrt.default aten.std.correction aten.tanh.default
        aten.threshold.default aten.threshold_backward.default aten.unfold_backward.default aten.var.correction
    """,
    "bfloat16 float32 float64": """
        aten.rrelu_with_noise_backward.default aten.sigmoid_backward.default
    """,
    "float16 bfloat16 float32": """
        aten._adaptive_avg_pool2d.default aten.acos.default aten.acosh.default aten.asin.default aten.asinh.default
        aten.atan.default aten.atanh.default aten.avg_pool2d.default aten.convolution.default aten.cos.default
        aten.cosh.default aten.sin.default aten.sinh.default aten.tan.default
    """,
    "float32 float64": """
        aten._euclidean_dist.default aten._scaled_dot_product_flash_attention_for_cpu.default aten.glu_backward.default
        aten.huber_loss_backward.default aten.logit.default aten.logspace.Scalar_Tensor aten.logsumexp.default
        aten.mse_loss.default aten.nll_loss2d_forward.default aten.silu_backward.default aten.soft_margin_loss.default
        aten.special_xlog1py.default aten.tanh_backward.default aten.xlogy.Tensor
    """,
    "float32": """
        aten.avg_pool3d.default aten.col2im.default aten.erf.default aten.im2col.default
    """,
    "float64": """
        aten.linspace.default
    """,
}
