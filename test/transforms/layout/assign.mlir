// RUN: opt-tool %s --split-input-file --pass assign-layout --elide-weights | filecheck %s

// A convolution requires channels-last, which propagates to adjacent ops, inputs and outputs.
// CHECK-LABEL: @constraint_propagation
// CHECK-SAME: onnx.layout = "0 2 3 1"{{.*}} -> {{.*}}onnx.layout = "0 2 3 1"{{.*}}layout.optimal = true
// CHECK: "onnx.Relu"{{.*}}onnx.layout = "0 2 3 1"
// CHECK: "onnx.Conv"{{.*}}onnx.layout = "n h w out kh kw in"
// CHECK: "onnx.Softmax"{{.*}}onnx.layout = "0 2 3 1"
func.func @constraint_propagation(%x: tensor<2x3x5x7xf32>) -> tensor<2x4x5x7xf32> {
  %w = onnx.Constant dense<1.0> : tensor<4x3x1x1xf32>
  %a = "onnx.Relu"(%x) : (tensor<2x3x5x7xf32>) -> tensor<2x3x5x7xf32>
  %b = "onnx.Conv"(%a, %w) : (tensor<2x3x5x7xf32>, tensor<4x3x1x1xf32>) -> tensor<2x4x5x7xf32>
  %c = "onnx.Softmax"(%b) {axis = 1} : (tensor<2x4x5x7xf32>) -> tensor<2x4x5x7xf32>
  return %c : tensor<2x4x5x7xf32>
}

// -----

// Without a spatial op, a rank-4 tensor stays in ONNX order.
// CHECK-LABEL: @unconstrained_ops
// CHECK-SAME: (%x: tensor<2x3x5x7xf32> {onnx.name = "input_0"})
// CHECK: "onnx.Relu"{{.*}}onnx.layout = "0 1 2 3"
func.func @unconstrained_ops(%x: tensor<2x3x5x7xf32>) -> tensor<2x3x5x7xf32> {
  %y = "onnx.Relu"(%x) : (tensor<2x3x5x7xf32>) -> tensor<2x3x5x7xf32>
  return %y : tensor<2x3x5x7xf32>
}

// -----

// An order may split an axis. The MatMul reads the flattened feature map with channels innermost.
// CHECK-LABEL: @flattened_feature_map
// CHECK: "onnx.Flatten"{{.*}}onnx.layout = "flat%35 flat/35"
// CHECK: "onnx.MatMul"{{.*}}onnx.layout = "m k%35 k/35 n"
func.func @flattened_feature_map(%x: tensor<1x3x5x7xf32>) -> tensor<1x2xf32> {
  %w = onnx.Constant dense<1.0> : tensor<105x2xf32>
  %a = "onnx.MaxPool"(%x) {kernel_shape = [1, 1]} : (tensor<1x3x5x7xf32>) -> tensor<1x3x5x7xf32>
  %b = "onnx.Flatten"(%a) : (tensor<1x3x5x7xf32>) -> tensor<1x105xf32>
  %c = "onnx.MatMul"(%b, %w) : (tensor<1x105xf32>, tensor<105x2xf32>) -> tensor<1x2xf32>
  return %c : tensor<1x2xf32>
}

// -----

// A conflict is resolved where the tensor is smallest: after the slice, and before the tile.
// CHECK-LABEL: @transpose_on_smallest_tensor
// CHECK: "onnx.Slice"{{.*}}onnx.layout = "0 2 3 1"
// CHECK: "onnx.Tile"{{.*}}onnx.layout = "0 1 2 3"
func.func @transpose_on_smallest_tensor(%x: tensor<1x3x8x8xf32>) -> (tensor<1x3x2x32xf32> {onnx.name = "y"}) {
  %zero = onnx.Constant dense<[0]> : tensor<1xi64>
  %two = onnx.Constant dense<[2]> : tensor<1xi64>
  %counts = onnx.Constant dense<[1, 1, 1, 4]> : tensor<4xi64>
  %a = "onnx.MaxPool"(%x) {kernel_shape = [1, 1]} : (tensor<1x3x8x8xf32>) -> tensor<1x3x8x8xf32>
  %b = "onnx.Slice"(%a, %zero, %two, %two) : (tensor<1x3x8x8xf32>, tensor<1xi64>, tensor<1xi64>, tensor<1xi64>) -> tensor<1x3x2x8xf32>
  %c = "onnx.Tile"(%b, %counts) : (tensor<1x3x2x8xf32>, tensor<4xi64>) -> tensor<1x3x2x32xf32>
  %d = "onnx.Custom"(%c) {function_name = "Opaque", domain_name = "example"} : (tensor<1x3x2x32xf32>) -> tensor<1x3x2x32xf32>
  return %d : tensor<1x3x2x32xf32>
}

// -----

// A 1x1 convolution accepts any spatial axis order. A larger kernel requires H, then W.
// CHECK-LABEL: @pointwise_conv
// CHECK: "onnx.Conv"{{.*}}onnx.layout = "n w {{.*}}h out in"
// CHECK: "onnx.Conv"{{.*}}onnx.layout = "n h w out kh kw in"
func.func @pointwise_conv(%x: tensor<1x5x7x16xf32>) -> (tensor<1x1x7x5xf32>, tensor<1x1x6x5xf32>) {
  %point = onnx.Constant dense<1.0> : tensor<1x16x1x1xf32>
  %wide = onnx.Constant dense<1.0> : tensor<1x1x2x1xf32>
  %a = "onnx.Transpose"(%x) {perm = [0, 3, 2, 1]} : (tensor<1x5x7x16xf32>) -> tensor<1x16x7x5xf32>
  %b = "onnx.Conv"(%a, %point) : (tensor<1x16x7x5xf32>, tensor<1x16x1x1xf32>) -> tensor<1x1x7x5xf32>
  %c = "onnx.Conv"(%b, %wide) : (tensor<1x1x7x5xf32>, tensor<1x1x2x1xf32>) -> tensor<1x1x6x5xf32>
  return %b, %c : tensor<1x1x7x5xf32>, tensor<1x1x6x5xf32>
}
