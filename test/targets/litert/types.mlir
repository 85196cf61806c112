// RUN: opt-tool %s -p litert-types | filecheck %s

!f16_row = tensor<1x1x1x1x1x1x1x4xf16>
!row = tensor<1x1x1x1x1x1x1x4xf32>
!one = tensor<1x1x1x1x1x1x1x1xf32>

// The inputs, outputs and weights keep their type.
// CHECK-LABEL: @float16
// CHECK-NEXT: %[[X:.*]] = barracuda.cast {{.*}}xf32>
// CHECK-NEXT: barracuda.constant {{.*}}xf16>
// CHECK-NEXT: %[[W:.*]] = barracuda.cast {{.*}}xf32>
// CHECK-NEXT: barracuda.dense %[[X]], %[[W]] : {{.*}}xf32>
// CHECK-NEXT: barracuda.cast {{.*}}xf16>
func.func @float16(%x: !f16_row) -> !f16_row {
  %w = barracuda.constant dense<0.5> : tensor<1x1x4x1x1x1x1x4xf16>
  %y = barracuda.dense %x, %w : !f16_row
  return %y : !f16_row
}

// CHECK-LABEL: @internal_uint8_becomes_int8
// CHECK:      %[[ZERO:.*]] = barracuda.constant dense<2> : {{.*}}xi8>
// CHECK-NEXT: %[[Q:.*]] = barracuda.quantize %{{.*}}, %[[ZERO]] : {{.*}}xi8>
// CHECK-NEXT: barracuda.dequantize %[[Q]], %{{.*}}, %[[ZERO]]
// CHECK-NEXT: barracuda.reshape {{.*}}xf32>
func.func @internal_uint8_becomes_int8(%x: !row) -> tensor<1x1x1x1x1x1x2x2xf32> {
  %s = barracuda.constant dense<0.5> : !one
  %z = barracuda.constant dense<130> : tensor<1x1x1x1x1x1x1x1xui8>
  %q = barracuda.quantize %x, %s, %z : tensor<1x1x1x1x1x1x1x4xui8>
  %r = barracuda.reshape %q : tensor<1x1x1x1x1x1x2x2xui8>
  %y = barracuda.dequantize %r, %s, %z : tensor<1x1x1x1x1x1x2x2xf32>
  return %y : tensor<1x1x1x1x1x1x2x2xf32>
}

// CHECK-LABEL: @returned_uint8_is_unchanged
// CHECK: barracuda.quantize {{.*}}xui8>
func.func @returned_uint8_is_unchanged(%x: !row) -> tensor<1x1x1x1x1x1x1x4xui8> {
  %s = barracuda.constant dense<0.5> : !one
  %q = barracuda.quantize %x, %s : tensor<1x1x1x1x1x1x1x4xui8>
  return %q : tensor<1x1x1x1x1x1x1x4xui8>
}

// A tensor has one scale in LiteRT.
// CHECK-LABEL: @two_scales
// CHECK-NOT: quantize
// CHECK:     barracuda.round
// CHECK-NOT: quantize
func.func @two_scales(%x: !row) -> !row {
  %s = barracuda.constant dense<0.5> : !one
  %t = barracuda.constant dense<0.25> : !one
  %q = barracuda.quantize %x, %s : tensor<1x1x1x1x1x1x1x4xi8>
  %y = barracuda.dequantize %q, %t : !row
  return %y : !row
}

// Long sums are split where float32 could round them. A vector operand is not rewritten.
// CHECK-LABEL: @integer_product
// CHECK-COUNT-2: barracuda.dense
// CHECK:         barracuda.add {{.*}}xi32>
// CHECK:         "onnx.MatMulInteger"(%v,
func.func @integer_product(%x: tensor<3x1024xui8>, %v: tensor<1024xui8>) -> (tensor<3x2xi32>, tensor<2xi32>) {
  %w = onnx.Constant dense<127> : tensor<1024x2xi8>
  %y = "onnx.MatMulInteger"(%x, %w) : (tensor<3x1024xui8>, tensor<1024x2xi8>) -> tensor<3x2xi32>
  %z = "onnx.MatMulInteger"(%v, %w) : (tensor<1024xui8>, tensor<1024x2xi8>) -> tensor<2xi32>
  return %y, %z : tensor<3x2xi32>, tensor<2xi32>
}
