// RUN: opt-tool %s -p 'decompose{layers=scatter_nd}' | filecheck %s

// The last update of row 1 is row 3 + 1 of the concatenation.
// CHECK-LABEL: @constant_indices
// CHECK-DAG: barracuda.constant dense<{{\[+}}0, 4, 2{{\]+}}>
// CHECK-DAG: barracuda.concat
// CHECK: barracuda.gather
// CHECK-NOT: barracuda.scatter_nd
func.func @constant_indices(%x: tensor<1x1x1x1x1x1x3x2xf32>, %u: tensor<1x1x1x1x1x1x2x2xf32>) -> tensor<1x1x1x1x1x1x3x2xf32> {
  %i = barracuda.constant dense<[[[[[[[[1], [-2]]]]]]]]> : tensor<1x1x1x1x1x1x2x1xi64>
  %y = barracuda.scatter_nd %x, %i, %u slots=[WC, WC, WC, WC] : tensor<1x1x1x1x1x1x3x2xf32>
  return %y : tensor<1x1x1x1x1x1x3x2xf32>
}

// CHECK-LABEL: @computed_indices
// CHECK: barracuda.equal
// CHECK: barracuda.where
// CHECK-NEXT: barracuda.reduce_sum
func.func @computed_indices(%x: tensor<1x1x1x1x1x1x3x2xf32>, %i: tensor<1x1x1x1x1x1x2x1xi64>, %u: tensor<1x1x1x1x1x1x2x2xf32>) -> tensor<1x1x1x1x1x1x3x2xf32> {
  %y = barracuda.scatter_nd %x, %i, %u slots=[WC, WC, WC, WC] reduction=add : tensor<1x1x1x1x1x1x3x2xf32>
  return %y : tensor<1x1x1x1x1x1x3x2xf32>
}

// Comparing every index with every row would take quadratic time.
// CHECK-LABEL: @many_computed_indices
// CHECK-NEXT: barracuda.scatter_nd
func.func @many_computed_indices(%x: tensor<1x1x1x1x1x1x9000x2xf32>, %i: tensor<1x1x1x1x1x1x9000x1xi64>, %u: tensor<1x1x1x1x1x1x9000x2xf32>) -> tensor<1x1x1x1x1x1x9000x2xf32> {
  %y = barracuda.scatter_nd %x, %i, %u slots=[WC, WC, WC, WC] reduction=add : tensor<1x1x1x1x1x1x9000x2xf32>
  return %y : tensor<1x1x1x1x1x1x9000x2xf32>
}
