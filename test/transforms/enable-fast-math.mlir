// RUN: opt-tool %s -p enable-fast-math,layout-nhwc -o %t.mlir && opt-tool %t.mlir | filecheck %s
// RUN: opt-tool %t.mlir -o %t.onnx --check
// RUN: opt-tool %t.mlir -o %t.nn
// RUN: opt-tool %s -p layout-nhwc | filecheck %s --check-prefix DEFAULT

// CHECK:       module attributes {{.*}}opt_tool.fast_math
// CHECK:       barracuda.relu
// DEFAULT-NOT: fast_math
func.func @main_graph(%x: tensor<1x4xf32>) -> tensor<1x4xf32> {
  %y = "onnx.Relu"(%x) : (tensor<1x4xf32>) -> tensor<1x4xf32>
  onnx.Return %y : tensor<1x4xf32>
}
