// RUN: opt-tool %s -p litert-int8 | filecheck %s
// RUN: opt-tool %s -p prepare-litert | opt-tool -p litert-int8 - | filecheck %s --check-prefix=SPLIT

!floats = tensor<1x1x1x1x1x1x1x4xf32>
!bytes = tensor<1x1x1x1x1x1x1x4xi8>
!scale = tensor<1x1x1x1x1x1x1x1xf32>
!weights = tensor<1x1x4x1x1x1x1x4xf32>

// The attribute holds the parameters of the quantize. The relu is fused into the add.
// CHECK-LABEL: @rescaled_add
// CHECK:      barracuda.add {{.*}} {litert.int8 = {scale = 2.500000e-01 : f32, zero_point = 3 : i8}}
// CHECK-NEXT: barracuda.relu %{{[a-z0-9]+}} :
func.func @rescaled_add(%x: !bytes) -> !bytes {
  %s = barracuda.constant dense<0.5> : !scale
  %t = barracuda.constant dense<0.25> : !scale
  %z = barracuda.constant dense<3> : tensor<1x1x1x1x1x1x1x1xi8>
  %a = barracuda.dequantize %x, %s : !floats
  %sum = barracuda.add %a, %a : !floats
  %r = barracuda.relu %sum : !floats
  %y = barracuda.quantize %r, %t, %z : !bytes
  return %y : !bytes
}

// Data movement keeps the parameters of its input, and needs no quantize.
// CHECK-LABEL: @data_movement
// CHECK: barracuda.concat {{.*}} {litert.int8 = {scale = 5.000000e-01 : f32, zero_point = 0 : i8}}
func.func @data_movement(%x: !bytes) -> tensor<1x1x1x1x1x1x1x8xf32> {
  %s = barracuda.constant dense<0.5> : !scale
  %a = barracuda.dequantize %x, %s : !floats
  %y = barracuda.concat %a, %a axis=C : tensor<1x1x1x1x1x1x1x8xf32>
  return %y : tensor<1x1x1x1x1x1x1x8xf32>
}

// CHECK-LABEL: @symmetric_weights
// CHECK: barracuda.dense {{.*}} {litert.int8
func.func @symmetric_weights(%x: !bytes) -> !bytes {
  %s = barracuda.constant dense<0.5> : !scale
  %k = barracuda.constant dense<-127> : tensor<1x1x4x1x1x1x1x4xi8>
  %a = barracuda.dequantize %x, %s : !floats
  %w = barracuda.dequantize %k, %s : !weights
  %d = barracuda.dense %a, %w : !floats
  %y = barracuda.quantize %d, %s : !bytes
  return %y : !bytes
}

// These stay in float: a weight of -128, a scale ratio of 256, and an unquantized result.
// CHECK-LABEL: @unsupported_layers_stay_float
// CHECK-NOT: litert.int8
// After litert-types, copies of the input channels share each weight of -128.
// SPLIT-LABEL: @unsupported_layers_stay_float
// SPLIT:       barracuda.concat {{.*}} {litert.int8
// SPLIT:       barracuda.dense {{.*}} {litert.int8
// SPLIT-NOT:   litert.int8
func.func @unsupported_layers_stay_float(%x: !bytes) -> (!bytes, !bytes, !floats) {
  %s = barracuda.constant dense<0.5> : !scale
  %t = barracuda.constant dense<0.001953125> : !scale
  %k = barracuda.constant dense<-128> : tensor<1x1x4x1x1x1x1x4xi8>
  %a = barracuda.dequantize %x, %s : !floats
  %w = barracuda.dequantize %k, %s : !weights
  %d = barracuda.dense %a, %w : !floats
  %y = barracuda.quantize %d, %s : !bytes
  %sum = barracuda.add %a, %a : !floats
  %z = barracuda.quantize %sum, %t : !bytes
  %product = barracuda.mul %a, %a : !floats
  return %y, %z, %product : !bytes, !bytes, !floats
}
