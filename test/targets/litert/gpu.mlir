// RUN: opt-tool %s --split-input-file -p layout-nhwc,litert-layers --check | filecheck %s

// CHECK-LABEL: @reverse_exclusive_sum
// CHECK: barracuda.slice
// CHECK-NEXT: barracuda.pad
// CHECK-NEXT: barracuda.slice
// CHECK-NEXT: barracuda.cumsum
// CHECK-NOT: {{exclusive|reverse}}
// CHECK-NEXT: barracuda.slice
func.func @reverse_exclusive_sum(%x: tensor<2x5xf32>) -> tensor<2x5xf32> {
  %axis = "onnx.Constant"() {value = dense<1> : tensor<i64>} : () -> tensor<i64>
  %y = "onnx.CumSum"(%x, %axis) {exclusive = 1 : si64, reverse = 1 : si64} : (tensor<2x5xf32>, tensor<i64>) -> tensor<2x5xf32>
  return %y : tensor<2x5xf32>
}

// -----

// A max pool's padding repeats the edge, unless it is LiteRT's SAME.
// CHECK-LABEL: @pool_padding
// CHECK: %[[EDGE:.*]] = barracuda.slice
// CHECK-NEXT: %[[PADDED:.*]] = barracuda.concat %[[EDGE]],
// CHECK-NEXT: barracuda.max_pool %[[PADDED]] strides=[2] kernel=[3] :
// CHECK-NEXT: barracuda.max_pool {{.*}}pads
func.func @pool_padding(%x: tensor<1x2x6xf32>) -> tensor<1x2x3xf32> {
  %a = "onnx.MaxPool"(%x) {kernel_shape = [3], strides = [2], pads = [1, 1]} : (tensor<1x2x6xf32>) -> tensor<1x2x3xf32>
  %y = "onnx.MaxPool"(%a) {kernel_shape = [3], pads = [1, 1]} : (tensor<1x2x3xf32>) -> tensor<1x2x3xf32>
  return %y : tensor<1x2x3xf32>
}
