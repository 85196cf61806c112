// RUN: opt-tool %s -p litert-types | filecheck %s

!floats = tensor<1x1x1x1x1x1x1x2xf32>
!scale = tensor<1x1x1x1x1x1x1x1xf32>
!zero = tensor<1x1x1x1x1x1x1x1xui8>
!bytes = tensor<1x1x1x1x1x1x1x2xui8>
!weights = tensor<1x1x1x1x1x1x1x2xi8>

// The kernel quantizes its input. A copy of channel 1 takes the part of -128 that is below -127.
// CHECK-LABEL: @dynamic_range
// CHECK-NOT:   barracuda.round
// CHECK:       barracuda.gather %x,
// CHECK:       barracuda.concat %x,
// CHECK:       barracuda.constant dense<{{.*}}5, -127, -1]
// CHECK:       barracuda.dense {{.*}} quantize_input=true
func.func @dynamic_range(%x: !floats) -> !scale {
  %q, %s, %z = barracuda.dynamic_quantize %x : !bytes, !scale, !zero
  %a = barracuda.dequantize %q, %s, %z : !floats
  %k = barracuda.constant dense<[[[[[[[[5, -128]]]]]]]]> : !weights
  %t = barracuda.constant dense<0.5> : !scale
  %w = barracuda.dequantize %k, %t : !floats
  %y = barracuda.dense %a, %w : !scale
  return %y : !scale
}

// A layer with float weights has no such kernel, so the rounding stays.
// CHECK-LABEL: @float_weights
// CHECK:       barracuda.round
// CHECK:       barracuda.dense
func.func @float_weights(%x: !floats, %w: !floats) -> !scale {
  %q, %s, %z = barracuda.dynamic_quantize %x : !bytes, !scale, !zero
  %a = barracuda.dequantize %q, %s, %z : !floats
  %y = barracuda.dense %a, %w : !scale
  return %y : !scale
}

// Without a quantized input, the layer computes in float32 on the unchanged weights.
// CHECK-LABEL: @weight_only
// CHECK:       barracuda.constant dense<{{.*}}5, -128]
// CHECK:       barracuda.dense %x, %w :
func.func @weight_only(%x: !floats) -> !scale {
  %k = barracuda.constant dense<[[[[[[[[5, -128]]]]]]]]> : !weights
  %t = barracuda.constant dense<0.5> : !scale
  %w = barracuda.dequantize %k, %t : !floats
  %y = barracuda.dense %x, %w : !scale
  return %y : !scale
}
