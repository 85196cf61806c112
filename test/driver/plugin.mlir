// RUN: xdsl-opt %s -p layout-nhwc | filecheck %s
// RUN: xdsl-opt %s --print-op-generic | xdsl-opt -p layout-nhwc | opt-tool | filecheck %s

// Stock xdsl-opt finds the dialects and passes, and constants round-trip bit for bit.

// CHECK: barracuda.constant dense<{{.*}}0xFF800000{{.*}}16777216.0
// CHECK: barracuda.conv
func.func @main_graph(%x: tensor<1x2x4x4xf32>) -> tensor<1x1x4x4xf32> {
  %w = onnx.Constant dense<[[[[0xFF800000]], [[16777216.0]]]]> : tensor<1x2x1x1xf32>
  %y = "onnx.Conv"(%x, %w) : (tensor<1x2x4x4xf32>, tensor<1x2x1x1xf32>) -> tensor<1x1x4x4xf32>
  onnx.Return %y : tensor<1x1x4x4xf32>
}
