// RUN: opt-tool %s -p litert-tune | filecheck %s --check-prefixes CHECK,EXACT
// RUN: opt-tool %s -p enable-fast-math,litert-tune | filecheck %s --check-prefixes CHECK,FAST

!rgb = tensor<1x1x1x1x1x512x2x3xf32>
!deep = tensor<1x1x1x1x1x512x2x32xf32>

// CHECK-LABEL: @softmax_short_rows
// EXACT:      barracuda.constant dense<2.0{{.*}}> : tensor<1x1x1x1x1x1x1x3xf32>
// FAST:       barracuda.constant dense<2.0{{.*}}> : tensor<1x1x1x1x1x1x2x3xf32>
// CHECK-NEXT: barracuda.mul
// CHECK-NEXT: barracuda.reduce_max
// CHECK-NOT:  barracuda.softmax
func.func @softmax_short_rows(%x: !rgb) -> !rgb {
  %scale = barracuda.constant dense<2.0> : tensor<1x1x1x1x1x1x1x3xf32>
  %a = barracuda.mul %x, %scale : !rgb
  %y = barracuda.softmax %a axis=C : !rgb
  return %y : !rgb
}

// CHECK-LABEL: @softmax_long_rows
// CHECK-NEXT: barracuda.constant {{.*}} : tensor<1x1x1x1x1x1x1x32xf32>
// CHECK-NEXT: barracuda.mul
// CHECK-NEXT: barracuda.softmax
func.func @softmax_long_rows(%x: !deep) -> !deep {
  %scale = barracuda.constant dense<2.0> : tensor<1x1x1x1x1x1x1x32xf32>
  %a = barracuda.mul %x, %scale : !deep
  %y = barracuda.softmax %a axis=C : !deep
  return %y : !deep
}

!scores = tensor<1x1x1x1x1x4x8x8xf32>
!keys = tensor<1x1x1x1x1x1x1x8xi1>
!all = tensor<1x1x1x1x1x4x8x8xi1>
// CHECK-LABEL: @negated_operand
// CHECK-NEXT: barracuda.where %all, %z, %x
// CHECK-NEXT: barracuda.where %keys, %x, %z
func.func @negated_operand(%x: !scores, %z: !scores, %keys: !keys, %all: !all) -> (!scores, !scores) {
  %none = barracuda.not %all : !all
  %a = barracuda.where %none, %x, %z : !scores
  %b = barracuda.where %keys, %x, %z : !scores
  return %a, %b : !scores, !scores
}

!row = tensor<1x1x1x1x1x1x1x8xf32>
// CHECK-LABEL: @prelu_and_expand
// CHECK:      barracuda.leaky_relu %x alpha=0.5
// CHECK-NEXT: barracuda.prelu
// EXACT-NEXT: barracuda.expand
// FAST-NEXT:  barracuda.constant dense<1.0{{.*}}> : tensor<1x1x1x1x1x4x8x1xf32>
// FAST-NEXT:  barracuda.mul
// CHECK-NEXT: barracuda.expand %keys
func.func @prelu_and_expand(%x: !row, %keys: !keys) -> (!scores, !all) {
  %one = barracuda.constant dense<0.5> : tensor<1x1x1x1x1x1x1x1xf32>
  %a = barracuda.prelu %x, %one : !row
  %b = barracuda.prelu %a, %x : !row
  %y = barracuda.expand %b : !scores
  %z = barracuda.expand %keys : !all
  return %y, %z : !scores, !all
}
