// RUN: opt-tool %s -p expand-quantized | filecheck %s

// CHECK-LABEL: @qlinear_matmul
// CHECK:       %[[A:.*]] = "onnx.DequantizeLinear"(%x, %s, %z)
// CHECK:       %[[B:.*]] = "onnx.DequantizeLinear"(%x, %s, %z)
// CHECK:       %[[Y:.*]] = "onnx.MatMul"(%[[A]], %[[B]])
// CHECK:       "onnx.QuantizeLinear"(%[[Y]], %s, %z)
func.func @qlinear_matmul(%x: tensor<2x2xui8>, %s: tensor<f32>, %z: tensor<ui8>) -> tensor<2x2xui8> {
  %y = "onnx.QLinearMatMul"(%x, %s, %z, %x, %s, %z, %s, %z)
    : (tensor<2x2xui8>, tensor<f32>, tensor<ui8>, tensor<2x2xui8>, tensor<f32>, tensor<ui8>,
       tensor<f32>, tensor<ui8>) -> tensor<2x2xui8>
  return %y : tensor<2x2xui8>
}

// An int32 result must stay exact.
// CHECK-LABEL: @integer_result
// CHECK-NEXT:  "onnx.MatMulInteger"(%x, %x)
func.func @integer_result(%x: tensor<2x2xui8>) -> tensor<2x2xi32> {
  %y = "onnx.MatMulInteger"(%x, %x) : (tensor<2x2xui8>, tensor<2x2xui8>) -> tensor<2x2xi32>
  return %y : tensor<2x2xi32>
}
