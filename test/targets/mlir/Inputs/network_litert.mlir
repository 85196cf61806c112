// opt-tool format 1
builtin.module attributes {onnx.graph_name = "network", litert.prepared} {
  func.func @main_graph(%0: tensor<1x1x1x1x1x6x6x4xf32> {onnx.name = "image", barracuda.slots = "NCHW"}) -> (tensor<1x1x1x1x1x1x1x3xf32> {onnx.name = "logits", barracuda.slots = "NC"}, tensor<1x1x1x1x1x1x1x3xf32> {onnx.name = "scores", barracuda.slots = "NC"}, tensor<1x1x1x1x1x1x1x2xf32> {onnx.name = "largest", barracuda.slots = "NC"}, tensor<1x1x1x1x1x1x1x2xi64> {onnx.name = "indices", barracuda.slots = "NC"}) attributes {layout.optimal = true} {
    %1 = barracuda.slice %0 axes=W starts=[1] ends=[2] : tensor<1x1x1x1x1x6x1x4xf32> loc("padded")
    %2 = barracuda.slice %0 axes=W starts=[4] ends=[5] : tensor<1x1x1x1x1x6x1x4xf32> loc("padded")
    %3 = barracuda.concat %1, %0, %2 axis=W : tensor<1x1x1x1x1x6x8x4xf32> loc("padded")
    %4 = barracuda.slice %3 axes=H starts=[1] ends=[2] : tensor<1x1x1x1x1x1x8x4xf32> loc("padded")
    %5 = barracuda.slice %3 axes=H starts=[4] ends=[5] : tensor<1x1x1x1x1x1x8x4xf32> loc("padded")
    %6 = barracuda.concat %4, %3, %5 axis=H : tensor<1x1x1x1x1x8x8x4xf32> loc(""("padded"))
    %7 = barracuda.constant dense<[[[[[[[[0.97156906, 0.7165771, 0.9575253, 0.47950748, 0.8041773, 0.2523192, 0.33296412, 0.42170668, 0.97156906, 0.7165771, 0.9575253, 0.47950748, 0.8041773, 0.2523192, 0.33296412, 0.42170668]]]]]]]]> : tensor<1x1x1x1x1x1x1x16xf32>
    %8 = barracuda.constant #onnx.stored<"network_litert.mlir.c77923b7.weights", 64, 0x47A16974> : tensor<1x1x16x1x1x3x4x4xf32>
    %9 = barracuda.conv %6, %8, %7 activation=relu strides=[1, 2] : tensor<1x1x1x1x1x6x3x16xf32> loc("conv")
    %10 = barracuda.reshape %9 : tensor<1x1x1x1x1x6x6x8xf32> loc("conv"("rectified"))
    %11 = barracuda.constant #onnx.stored<"network_litert.mlir.c77923b7.weights", 3136, 0x82B9E62F> : tensor<1x1x8x1x1x3x3x1xf32>
    %12 = barracuda.conv %10, %11 strides=[1, 1] pads=[1, 1, 1, 1] groups=8 : tensor<1x1x1x1x1x6x6x8xf32> loc(""("depthwise"))
    %13 = barracuda.max_pool %12 strides=[2, 2] kernel=[2, 2] : tensor<1x1x1x1x1x3x3x8xf32> loc(""("pooled"))
    %14 = barracuda.constant dense<[[[[[[[[0.11440206, -0.22577946, -0.34324172, 0.21628755, 0.4357706, 0.22117676, -0.104383826, -0.059762213]]]]], [[[[[-0.13408807, 0.14490326, -0.399796, -0.034847207, 0.14657335, 0.009506269, -0.04969531, 0.6382148]]]]], [[[[[0.12927055, -0.02791143, 0.295452, 0.07758689, -0.1388798, 0.048903674, -0.0023469154, -0.03344246]]]]], [[[[[0.029238818, 0.047185753, -0.29895705, 0.07173341, 0.2171399, 0.44187227, 0.04098871, 0.277573]]]]], [[[[[0.18627231, -0.046219714, -0.1379532, -0.18001592, 0.04404124, 0.53274304, 0.066295005, 0.1277305]]]]], [[[[[0.3333428, -0.18793829, 0.14065756, 0.014354166, 0.012233811, -0.120636225, 0.036052328, -0.022840142]]]]], [[[[[0.25460216, -0.06441558, -0.2506844, -0.08736679, -0.1690015, 0.4589754, -0.38058877, -0.20512822]]]]], [[[[[0.37968725, 0.05864448, -0.081599966, 0.105538845, 0.08946722, 0.019701967, 0.07146329, 0.0679171]]]]]]]]> : tensor<1x1x8x1x1x1x1x8xf32>
    %15 = barracuda.conv %13, %14 strides=[1, 1] : tensor<1x1x1x1x1x3x3x8xf32> loc("deconv")
    %16 = barracuda.reshape %15 : tensor<1x1x1x1x1x3x6x4xf32> loc("deconv")
    %17 = barracuda.constant dense<[[[[[[[[0.5309515, -0.024176113, -0.11880477, 0.22587296, -0.048494227, 0.2282248, 0.0057194545, 0.25047144]]]]], [[[[[-0.3387676, 0.17049193, 0.23553082, -0.05068734, -0.27590233, -0.19559965, 0.10854529, 0.24991511]]]]], [[[[[-0.16717012, -0.048450813, -0.57006466, 0.25156394, 0.2725756, 0.013008118, 0.065198876, -0.29565072]]]]], [[[[[-0.00037960993, -0.21638213, -0.2947115, 0.36970177, -0.10705955, 0.40194973, 0.14748578, 0.04321402]]]]], [[[[[-0.4197873, 0.284777, 0.49687746, 0.030319314, -0.1681182, -0.070103034, -0.058084756, 0.09873035]]]]], [[[[[-0.29986516, 0.19265781, 0.09443139, 0.15375131, -0.28197178, -0.0460605, -0.22122046, 0.31668192]]]]], [[[[[0.13503179, -0.4237481, 0.19170447, -0.1528689, 0.3438846, 0.33933952, 0.15589987, 0.04056925]]]]], [[[[[0.24756183, 0.18561156, 0.26308545, -0.12636034, 0.013620803, 0.17873386, -0.16627522, -0.09480347]]]]]]]]> : tensor<1x1x8x1x1x1x1x8xf32>
    %18 = barracuda.conv %13, %17 strides=[1, 1] : tensor<1x1x1x1x1x3x3x8xf32> loc("deconv")
    %19 = barracuda.reshape %18 : tensor<1x1x1x1x1x3x6x4xf32> loc("deconv")
    %20 = barracuda.concat %16, %19 axis=W : tensor<1x1x1x1x1x3x12x4xf32> loc("deconv")
    %21 = barracuda.reshape %20 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("deconv"))
    %22 = barracuda.constant dense<[[[[[[[[0.3343852, 0.79956865, 0.2672038, 0.45011994]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xf32>
    %23 = barracuda.constant dense<[[[[[[[[0.40416995, 0.7968807, 0.48724785, 0.2697506]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xf32>
    %24 = barracuda.reduce_mean %21 axes=HW : tensor<1x1x1x1x1x1x1x4xf32> loc("normalized")
    %25 = barracuda.sub %21, %24 : tensor<1x1x1x1x1x6x6x4xf32> loc("normalized")
    %26 = barracuda.mul %25, %25 : tensor<1x1x1x1x1x6x6x4xf32> loc("normalized")
    %27 = barracuda.reduce_mean %26 axes=HW : tensor<1x1x1x1x1x1x1x4xf32> loc("normalized")
    %28 = barracuda.constant dense<1.0e-05> : tensor<1x1x1x1x1x1x1x1xf32>
    %29 = barracuda.add %27, %28 : tensor<1x1x1x1x1x1x1x4xf32> loc("normalized")
    %30 = barracuda.sqrt %29 : tensor<1x1x1x1x1x1x1x4xf32> loc("normalized")
    %31 = barracuda.reciprocal %30 : tensor<1x1x1x1x1x1x1x4xf32> loc("normalized")
    %32 = barracuda.mul %31, %22 : tensor<1x1x1x1x1x1x1x4xf32> loc("normalized")
    %33 = barracuda.mul %25, %32 : tensor<1x1x1x1x1x6x6x4xf32> loc("normalized")
    %34 = barracuda.add %33, %23 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("normalized"))
    %35 = barracuda.constant dense<[[[[[[[[0.4963537, 0.4614639, 0.7736171, 0.45609778]]]]]]]]> : tensor<1x1x1x1x1x1x1x4xf32>
    %36 = barracuda.prelu %34, %35 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("activated"))
    %37 = barracuda.resize %36 scales=[2.0, 2.0] mode=linear : tensor<1x1x1x1x1x12x12x4xf32> loc(""("resized"))
    %38 = barracuda.depth_to_space %37 block=2 : tensor<1x1x1x1x1x24x24x1xf32> loc(""("shuffled"))
    %39 = barracuda.avg_pool %38 strides=[4, 4] kernel=[4, 4] : tensor<1x1x1x1x1x6x6x1xf32> loc(""("averaged"))
    %40 = barracuda.add %0, %39 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("residual"))
    %41 = barracuda.constant dense<-2.0> : tensor<1x1x1x1x1x1x1x1xf32>
    %42 = barracuda.max %40, %41 : tensor<1x1x1x1x1x6x6x4xf32> loc("clipped")
    %43 = barracuda.constant dense<3.0> : tensor<1x1x1x1x1x1x1x1xf32>
    %44 = barracuda.min %42, %43 : tensor<1x1x1x1x1x6x6x4xf32> loc(""("clipped"))
    %45 = barracuda.reduce_mean %44 axes=H : tensor<1x1x1x1x1x1x6x4xf32> loc(""("rows"))
    %46 = barracuda.transpose %45 perm=SRNTDHCW : tensor<1x1x1x1x1x1x4x6xf32> loc("gram")
    %47 = barracuda.matmul %46, %45 : tensor<1x1x1x1x1x1x4x4xf32> loc(""("gram"))
    %48 = barracuda.slice %46 axes=C starts=[0] ends=[2] : tensor<1x1x1x1x1x1x4x2xf32> loc("left")
    %49 = barracuda.constant dense<[[[[[[[[2, 0]]]]]]]]> : tensor<1x1x1x1x1x1x1x2xi64>
    %50 = barracuda.gather %47, %49 axis=C : tensor<1x1x1x1x1x1x4x2xf32> loc(""("picked"))
    %51 = barracuda.tanh %50 : tensor<1x1x1x1x1x1x4x2xf32> loc(""("squashed"))
    %52 = barracuda.slice %47 axes=C starts=[1] ends=[2] : tensor<1x1x1x1x1x1x4x1xf32> loc("tail")
    %53 = barracuda.concat %48, %51, %52, %52 axis=C : tensor<1x1x1x1x1x1x4x6xf32> loc(""("tiled"))
    %54 = barracuda.constant dense<[[[[[[[[0.4175246, 0.98934233, 0.51233125, 0.59777004, 0.344259, 0.85718304], [0.4695181, 0.7514756, 0.37468448, 0.48109046, 0.50739557, 0.38929918], [0.22805075, 0.8161671, 0.96028376, 0.38099828, 0.3301211, 0.47808334], [0.2662128, 0.7197863, 0.49484202, 0.64998287, 0.92468, 0.88926345]]]]]]]]> : tensor<1x1x1x1x1x1x4x6xf32>
    %55 = barracuda.reduce_mean %53 axes=WC : tensor<1x1x1x1x1x1x1x1xf32> loc("embedding")
    %56 = barracuda.sub %53, %55 : tensor<1x1x1x1x1x1x4x6xf32> loc("embedding")
    %57 = barracuda.mul %56, %56 : tensor<1x1x1x1x1x1x4x6xf32> loc("embedding")
    %58 = barracuda.reduce_mean %57 axes=WC : tensor<1x1x1x1x1x1x1x1xf32> loc("embedding")
    %59 = barracuda.constant dense<1.0e-05> : tensor<1x1x1x1x1x1x1x1xf32>
    %60 = barracuda.add %58, %59 : tensor<1x1x1x1x1x1x1x1xf32> loc("embedding")
    %61 = barracuda.sqrt %60 : tensor<1x1x1x1x1x1x1x1xf32> loc("embedding")
    %62 = barracuda.reciprocal %61 : tensor<1x1x1x1x1x1x1x1xf32> loc("embedding")
    %63 = barracuda.mul %56, %62 : tensor<1x1x1x1x1x1x4x6xf32> loc("embedding")
    %64 = barracuda.mul %63, %54 : tensor<1x1x1x1x1x1x4x6xf32> loc(""("embedding"))
    %65 = barracuda.reshape %64 : tensor<1x1x1x1x1x1x1x24xf32> loc("dense")
    %66 = barracuda.constant #onnx.stored<"network_litert.mlir.c77923b7.weights", 3456, 0xC7966E3A> : tensor<1x1x3x1x1x1x1x24xf32>
    %67 = barracuda.dense %65, %66 : tensor<1x1x1x1x1x1x1x3xf32> loc("dense"("logits"))
    %68 = barracuda.softmax %67 axis=C : tensor<1x1x1x1x1x1x1x3xf32> loc(""("scores"))
    %69, %70 = barracuda.top_k %67 axis=C k=[2] : tensor<1x1x1x1x1x1x1x2xf32>, tensor<1x1x1x1x1x1x1x2xi64> loc(""("largest"("indices")))
    onnx.Return %67, %68, %69, %70 : tensor<1x1x1x1x1x1x1x3xf32>, tensor<1x1x1x1x1x1x1x3xf32>, tensor<1x1x1x1x1x1x1x2xf32>, tensor<1x1x1x1x1x1x1x2xi64>
  }
  "onnx.EntryPoint"() <{func = @main_graph}> : () -> ()
}
