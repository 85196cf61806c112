// RUN: opt-tool %s --split-input-file --pass fold-transposes | filecheck %s

!image = tensor<1x1x1x1x1x2x3x4xf32>
!planes = tensor<1x1x1x1x1x4x2x3xf32>
!columns = tensor<1x1x1x1x1x3x4x2xf32>

// Chains are composed and identities removed. The first transpose remains, as it is an output.
// CHECK-LABEL: @transpose_chains
// CHECK-NEXT: %a = barracuda.transpose %x perm=SRNTDCHW
// CHECK-NEXT: %[[B:\w+]] = barracuda.transpose %x perm=SRNTDWCH
// CHECK-NEXT: return %a, %[[B]], %x
func.func @transpose_chains(%x: !image) -> (!planes, !columns, !image) {
  %a = barracuda.transpose %x perm=SRNTDCHW : !planes
  %b = barracuda.transpose %a perm=SRNTDCHW : !columns
  %c = barracuda.transpose %b perm=SRNTDCHW : !image
  return %a, %b, %c : !planes, !columns, !image
}

// -----

// The first transpose permutes only unit slots. A `?` may exceed 1, so the second remains.
// CHECK-LABEL: @unit_slots
// CHECK-NEXT: barracuda.reshape %x : tensor<1x1x1x1x1x4x1x1xf32>
// CHECK-NEXT: barracuda.transpose %y
func.func @unit_slots(%x: tensor<1x1x1x1x1x1x1x4xf32>, %y: tensor<1x1x1x1x1x?x1x4xf32>) -> (tensor<1x1x1x1x1x4x1x1xf32>, tensor<1x1x1x1x1x4x?x1xf32>) {
  %a = barracuda.transpose %x perm=SRNTDCHW : tensor<1x1x1x1x1x4x1x1xf32>
  %b = barracuda.transpose %y perm=SRNTDCHW : tensor<1x1x1x1x1x4x?x1xf32>
  return %a, %b : tensor<1x1x1x1x1x4x1x1xf32>, tensor<1x1x1x1x1x4x?x1xf32>
}

// -----

!rows = tensor<1x1x1x1x1x1x6x4xf32>

// Two transposes cancel across a reshape that merges slots, but not one that resplits them.
// CHECK-LABEL: @across_reshapes
// CHECK-NEXT: barracuda.transpose %x
// CHECK-NEXT: %[[SAME:\w+]] = barracuda.reshape %x : tensor<1x1x1x1x1x1x6x4xf32>
// CHECK-NEXT: %d = barracuda.reshape %a
// CHECK-NEXT: %e = barracuda.transpose %d
// CHECK-NEXT: return %[[SAME]], %e
func.func @across_reshapes(%x: tensor<1x1x1x1x1x2x3x4xf32>) -> (!rows, tensor<1x1x1x1x1x1x4x6xf32>) {
  %a = barracuda.transpose %x perm=SRNTDCHW : tensor<1x1x1x1x1x4x2x3xf32>
  %b = barracuda.reshape %a : tensor<1x1x1x1x1x1x4x6xf32>
  %c = barracuda.transpose %b perm=SRNTDHCW : !rows
  %d = barracuda.reshape %a : !rows
  %e = barracuda.transpose %d perm=SRNTDHCW : tensor<1x1x1x1x1x1x4x6xf32>
  return %c, %e : !rows, tensor<1x1x1x1x1x1x4x6xf32>
}

// -----

// CHECK-LABEL: @transposed_constant
// CHECK-NEXT: barracuda.constant dense<{{\[+}}1, 3], [2, 4]{{\]+}}>
// CHECK-NEXT: return
func.func @transposed_constant() -> tensor<1x1x1x1x1x1x2x2xi32> {
  %k = barracuda.constant dense<[[[[[[[[1, 2], [3, 4]]]]]]]]> : tensor<1x1x1x1x1x1x2x2xi32>
  %t = barracuda.transpose %k perm=SRNTDHCW : tensor<1x1x1x1x1x1x2x2xi32>
  return %t : tensor<1x1x1x1x1x1x2x2xi32>
}
