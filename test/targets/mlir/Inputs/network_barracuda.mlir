// opt-tool format 1
builtin.module attributes {onnx.graph_name = "network"} {
  func.func @main_graph(%0: tensor<1x1x1x1x1x6x6x4xf32> {onnx.name = "image", barracuda.slots = "NCHW"}) -> (tensor<1x1x1x1x1x1x1x3xf32> {onnx.name = "logits", barracuda.slots = "NC"}, tensor<1x1x1x1x1x1x1x3xf32> {onnx.name = "scores", barracuda.slots = "NC"}, tensor<1x1x1x1x1x1x1x2xf32> {onnx.name = "largest", barracuda.slots = "NC"}, tensor<1x1x1x1x1x1x1x2xi64> {onnx.name = "indices", barracuda.slots = "NC"}) attributes {layout.optimal = true} {
    %1 = barracuda.pad %0 axes=HW pads=[1, 1, 1, 1] mode=reflect : tensor<1x1x1x1x1x8x8x4xf32> loc(""("padded"))
    %2 = barracuda.constant #onnx.stored<"network_barracuda.mlir.9c272a03.weights", 64, 0xF8B9C325> : tensor<1x1x8x1x1x3x3x4xf32>
    %3 = barracuda.constant dense<[[[[[[[[0.97156906, 0.7165771, 0.9575253, 0.47950748, 0.8041773, 0.2523192, 0.33296412, 0.42170668]]]]]]]]> : tensor<1x1x1x1x1x1x1x8xf32>
    %4 = barracuda.conv %1, %2, %3 activation=relu strides=[1, 1] : tensor<1x1x1x1x1x6x6x8xf32> loc("conv"("rectified"))
    %5 = barracuda.constant #onnx.stored<"network_barracuda.mlir.9c272a03.weights", 1216, 0x82B9E62F> : tensor<1x1x8x1x1x3x3x1xf32>
    %6 = barracuda.conv %4, %5 strides=[1, 1] pads=[1, 1, 1, 1] groups=8 : tensor<1x1x1x1x1x6x6x8xf32> loc(""("depthwise"))
    %7 = barracuda.max_pool %6 strides=[2, 2] kernel=[2, 2] : tensor<1x1x1x1x1x3x3x8xf32> loc(""("pooled"))
    %8 = barracuda.constant #onnx.stored<"network_barracuda.mlir.9c272a03.weights", 1536, 0x06577478> : tensor<1x1x4x1x1x2x2x8xf32>
    %9 = barracuda.conv_transpose %7, %8 strides=[2, 2] : tensor<1x1x1x1x1x6x6x4xf32> loc(""("deconv"))
    %10 = barracuda.constant dense<[[[[[[[[0.3343852, 0.79956865, 0.2672038, 0.45011994]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xf32>
    %11 = barracuda.constant dense<[[[[[[[[0.40416995, 0.7968807, 0.48724785, 0.2697506]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xf32>
    %12 = barracuda.instance_norm %9, %10, %11 epsilon=1.0e-05 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("normalized"))
    %13 = barracuda.constant dense<[[[[[[[[0.4963537, 0.4614639, 0.7736171, 0.45609778]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xf32>
    %14 = barracuda.prelu %12, %13 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("activated"))
    %15 = barracuda.resize %14 scales=[2.0, 2.0] mode=linear : tensor<1x1x1x1x1x12x12x4xf32> loc(""("resized"))
    %16 = barracuda.depth_to_space %15 block=2 : tensor<1x1x1x1x1x24x24x1xf32> loc(""("shuffled"))
    %17 = barracuda.avg_pool %16 strides=[4, 4] kernel=[4, 4] : tensor<1x1x1x1x1x6x6x1xf32> loc(""("averaged"))
    %18 = barracuda.add %0, %17 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("residual"))
    %19 = barracuda.clip %18 min=-2.0 max=3.0 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("clipped"))
    %20 = barracuda.reduce_mean %19 axes=H : tensor<1x1x1x1x1x1x6x4xf32> loc(""("rows"))
    %21 = barracuda.transpose %20 perm=SRNTDHCW : tensor<1x1x1x1x1x1x4x6xf32> loc("gram")
    %22 = barracuda.matmul %21, %20 : tensor<1x1x1x1x1x1x4x4xf32> loc(""("gram"))
    %23 = barracuda.slice %21 axes=C starts=[0] ends=[2] : tensor<1x1x1x1x1x1x4x2xf32> loc("left")
    %24 = barracuda.constant dense<[[[[[[[[2, 0]]]]]]]]> : tensor<1x1x1x1x1x1x1x2xi64>
    %25 = barracuda.gather %22, %24 axis=C : tensor<1x1x1x1x1x1x4x2xf32> loc(""("picked"))
    %26 = barracuda.tanh %25 : tensor<1x1x1x1x1x1x4x2xf32> loc(""("squashed"))
    %27 = barracuda.slice %22 axes=C starts=[1] ends=[2] : tensor<1x1x1x1x1x1x4x1xf32> loc("tail")
    %28 = barracuda.concat %23, %26, %27, %27 axis=C : tensor<1x1x1x1x1x1x4x6xf32> loc(""("tiled"))
    %29 = barracuda.constant dense<[[[[[[[[0.4175246, 0.98934233, 0.51233125, 0.59777004, 0.344259, 0.85718304], [0.4695181, 0.7514756, 0.37468448, 0.48109046, 0.50739557, 0.38929918], [0.22805075, 0.8161671, 0.96028376, 0.38099828, 0.3301211, 0.47808334], [0.2662128, 0.7197863, 0.49484202, 0.64998287, 0.92468, 0.88926345]]]]]]]]> : tensor<1x1x1x1x1x1x4x6xf32>
    %30 = barracuda.layer_norm %28, %29 axes=WC epsilon=1.0e-05 : tensor<1x1x1x1x1x1x4x6xf32> loc(""("embedding"))
    %31 = barracuda.reshape %30 : tensor<1x1x1x1x1x1x1x24xf32> loc("dense")
    %32 = barracuda.constant #onnx.stored<"network_barracuda.mlir.9c272a03.weights", 2048, 0xC7966E3A> : tensor<1x1x3x1x1x1x1x24xf32>
    %33 = barracuda.dense %31, %32 : tensor<1x1x1x1x1x1x1x3xf32> loc("dense"("logits"))
    %34 = barracuda.softmax %33 axis=C : tensor<1x1x1x1x1x1x1x3xf32> loc(""("scores"))
    %35, %36 = barracuda.top_k %33 axis=C k=[2] : tensor<1x1x1x1x1x1x1x2xf32>, tensor<1x1x1x1x1x1x1x2xi64> loc(""("largest"("indices")))
    onnx.Return %33, %34, %35, %36 : tensor<1x1x1x1x1x1x1x3xf32>, tensor<1x1x1x1x1x1x1x3xf32>, tensor<1x1x1x1x1x1x1x2xf32>, tensor<1x1x1x1x1x1x1x2xi64>
  }
  "onnx.EntryPoint"() <{func = @main_graph}> : () -> ()
}
