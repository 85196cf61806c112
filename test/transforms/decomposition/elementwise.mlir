// RUN: opt-tool %s -p 'decompose{layers=activation,swish,scale_bias,small_power,truncated_mod}' | filecheck %s
// RUN: not opt-tool %s -p 'decompose{layers=swich}' 2>&1 | filecheck %s --check-prefix=TYPO

// TYPO: unknown decomposition 'swich'; did you mean 'swish'?

!row = tensor<1x1x1x1x1x1x1x4xf32>

// A layer that one decomposition emits is decomposed by another.
// CHECK-LABEL: @fused_activation
// CHECK:      %[[D:.*]] = barracuda.dense %{{[^ ]*}}, %{{[^ ]*}} :
// CHECK-NEXT: %[[S:.*]] = barracuda.sigmoid %[[D]]
// CHECK-NEXT: barracuda.mul %[[D]], %[[S]]
func.func @fused_activation(%x: !row, %w: tensor<1x1x4x1x1x1x1x4xf32>) -> !row {
  %y = barracuda.dense %x, %w activation=swish : !row
  return %y : !row
}

// CHECK-LABEL: @unselected_decomposition
// CHECK-NEXT: barracuda.mul
// CHECK-NEXT: barracuda.add
// CHECK-NEXT: barracuda.mish
func.func @unselected_decomposition(%x: !row) -> !row {
  %a = barracuda.scale_bias %x, %x, %x : !row
  %y = barracuda.mish %a : !row
  return %y : !row
}

// CHECK-LABEL: @powers
// CHECK:      %[[SQUARE:.*]] = barracuda.mul %[[X:.*]], %[[X]]
// CHECK-NEXT: %[[CUBE:.*]] = barracuda.mul %[[SQUARE]], %[[X]]
// CHECK-NEXT: barracuda.pow %[[CUBE]]
func.func @powers(%x: !row) -> !row {
  %three = barracuda.constant dense<3.0> : tensor<1x1x1x1x1x1x1x1xf32>
  %exponent = barracuda.constant dense<2.5> : tensor<1x1x1x1x1x1x1x1xf32>
  %a = barracuda.pow %x, %three : !row
  %y = barracuda.pow %a, %exponent : !row
  return %y : !row
}

// CHECK-LABEL: @remainders
// CHECK-NOT: fmod
// CHECK:     barracuda.where
func.func @remainders(%x: !row, %d: !row) -> !row {
  %y = barracuda.mod %x, %d fmod=1 : !row
  return %y : !row
}
