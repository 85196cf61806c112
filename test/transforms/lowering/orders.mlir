// RUN: opt-tool %s --split-input-file --verify-diagnostics --pass convert-onnx-to-barracuda | filecheck %s

// With no order assigned, tensors are in ONNX order, and a spatial layer is wrapped in transposes.
// CHECK-LABEL: @unassigned_order
// CHECK-NEXT: barracuda.transpose %x perm=SRNTDWCH : tensor<1x1x1x1x1x4x6x3xf32>
// CHECK-NEXT: barracuda.max_pool {{.*}} : tensor<1x1x1x1x1x3x6x3xf32>
// CHECK-NEXT: barracuda.transpose {{.*}} perm=SRNTDCHW : tensor<1x1x1x1x1x3x3x6xf32>
func.func @unassigned_order(%x: tensor<1x3x4x6xf32>) -> tensor<1x3x3x6xf32> {
  %y = "onnx.MaxPool"(%x) {kernel_shape = [2, 1]} : (tensor<1x3x4x6xf32>) -> tensor<1x3x3x6xf32>
  return %y : tensor<1x3x3x6xf32>
}

// -----

// Axes, pads and constants follow the order. Channel k of the constant stays with channel k.
// CHECK-LABEL: @remapped_axes
// CHECK-SAME: barracuda.slots = "NCHW"
// CHECK-NEXT: barracuda.constant dense<{{\[+}}1.0, 3.0], [2.0, 4.0]{{\]+}}> : tensor<1x1x1x1x1x1x2x2xf32>
// CHECK-NEXT: barracuda.add
// CHECK-NEXT: barracuda.pad {{.*}} axes=WC pads=[0, 1, 3, 0] : tensor<1x1x1x1x1x5x5x3xf32>
// CHECK-NEXT: barracuda.softmax {{.*}} axis=H
// CHECK-NEXT: return
func.func @remapped_axes(%x: tensor<1x2x5x2xf32> {onnx.layout = "0 2 3 1"}) -> (tensor<1x3x5x5xf32> {onnx.layout = "0 2 3 1"}) {
  %k = onnx.Constant dense<[[[1.0, 2.0]], [[3.0, 4.0]]]> : tensor<2x1x2xf32>
  %pads = onnx.Constant dense<[0, 1, 0, 0, 0, 0, 0, 3]> : tensor<8xi64>
  %a = "onnx.Add"(%x, %k) {onnx.layout = "0 2 3 1"} : (tensor<1x2x5x2xf32>, tensor<2x1x2xf32>) -> tensor<1x2x5x2xf32>
  %b = "onnx.Pad"(%a, %pads) {onnx.layout = "0 2 3 1"} : (tensor<1x2x5x2xf32>, tensor<8xi64>) -> tensor<1x3x5x5xf32>
  %c = "onnx.Softmax"(%b) {axis = -2, onnx.layout = "0 2 3 1"} : (tensor<1x3x5x5xf32>) -> tensor<1x3x5x5xf32>
  return %c : tensor<1x3x5x5xf32>
}

// -----

// Users that require the same layout share one conversion.
// CHECK-LABEL: @shared_conversion
// CHECK-NEXT: %[[T:\w+]] = barracuda.transpose %x
// CHECK-NEXT: barracuda.relu %[[T]]
// CHECK-NEXT: barracuda.neg %[[T]]
// CHECK-NEXT: return
func.func @shared_conversion(%x: tensor<2x3xf32>) -> (tensor<2x3xf32> {onnx.layout = "1 0"}, tensor<2x3xf32> {onnx.layout = "1 0"}) {
  %a = "onnx.Relu"(%x) {onnx.layout = "1 0"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  %b = "onnx.Neg"(%x) {onnx.layout = "1 0"} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  return %a, %b : tensor<2x3xf32>, tensor<2x3xf32>
}

// -----

func.func @incomplete_order(%x: tensor<2x6xf32>) -> tensor<2x6xf32> {
  // expected-error @+1 {{the factors of '0 1%4 1/4' do not cover label '1' exactly once}}
  %y = "onnx.Relu"(%x) {onnx.layout = "0 1%4 1/4"} : (tensor<2x6xf32>) -> tensor<2x6xf32>
  return %y : tensor<2x6xf32>
}
