// RUN: opt-tool %s --split-input-file --profile gpu -p layout-nhwc,litert-gpu --check | filecheck %s

// The mask value becomes -32768.
// CHECK-LABEL: @softmax_mask
// CHECK: %[[MASK_VALUE:.*]] = barracuda.constant dense<-{{32768.0|3.2768e\+04}}>
// CHECK-NEXT: %[[LOGITS:.*]] = barracuda.where %{{.*}}, %{{.*}}, %[[MASK_VALUE]]
// CHECK-NEXT: barracuda.softmax %[[LOGITS]]
func.func @softmax_mask(%x: tensor<2x5xf32>, %is_visible: tensor<2x5xi1>) -> tensor<2x5xf32> {
  %mask_value = onnx.Constant dense<-1.0e+30> : tensor<f32>
  %logits = "onnx.Where"(%is_visible, %x, %mask_value) : (tensor<2x5xi1>, tensor<2x5xf32>, tensor<f32>) -> tensor<2x5xf32>
  %y = "onnx.Softmax"(%logits) : (tensor<2x5xf32>) -> tensor<2x5xf32>
  return %y : tensor<2x5xf32>
}

// -----

// The result of a log_softmax depends on the mask value, which is therefore kept.
// CHECK-LABEL: @log_softmax_mask
// CHECK: barracuda.constant dense<-1.0e+30>
func.func @log_softmax_mask(%x: tensor<2x5xf32>, %is_visible: tensor<2x5xi1>) -> tensor<2x5xf32> {
  %mask_value = onnx.Constant dense<-1.0e+30> : tensor<f32>
  %logits = "onnx.Where"(%is_visible, %x, %mask_value) : (tensor<2x5xi1>, tensor<2x5xf32>, tensor<f32>) -> tensor<2x5xf32>
  %y = "onnx.LogSoftmax"(%logits) : (tensor<2x5xf32>) -> tensor<2x5xf32>
  return %y : tensor<2x5xf32>
}

// -----

// A sum of ten booleans fits int32.
// CHECK-LABEL: @bounded_int64_sum
// CHECK-NOT: xi64>
// CHECK: barracuda.reduce_sum {{.*}}xi32>
// CHECK-NOT: xi64>
func.func @bounded_int64_sum(%mask: tensor<2x5xi1>) -> tensor<1x1xf32> {
  %integers = "onnx.Cast"(%mask) {to = 7 : si64} : (tensor<2x5xi1>) -> tensor<2x5xi64>
  %sum = "onnx.ReduceSum"(%integers) : (tensor<2x5xi64>) -> tensor<1x1xi64>
  %y = "onnx.Cast"(%sum) {to = 1 : si64} : (tensor<1x1xi64>) -> tensor<1x1xf32>
  return %y : tensor<1x1xf32>
}
