// RUN: opt-tool %s --pass convert-barracuda-to-onnx | filecheck %s

!scalar = tensor<1x1x1x1x1x1x1x1xi64>
!matrix = tensor<1x1x?x1x1x1x1x?xf32>

// The scalars provably equal the dimensions of %y, so the reshape and the expand are no-ops.
// CHECK-LABEL: @equal_dims
// CHECK-NEXT: "onnx.Relu"
// CHECK-NEXT: return
func.func @equal_dims(%x: !matrix {barracuda.slots = "NC"}) -> (!matrix {barracuda.slots = "NC"}) {
  %n = barracuda.size %x axis=N : !scalar
  %c = barracuda.size %x axis=C : !scalar
  %y = barracuda.relu %x : !matrix
  %reshaped = barracuda.reshape %y, %n, %c : !matrix
  %expanded = barracuda.expand %reshaped, %n, %c : !matrix
  return %expanded : !matrix
}

// The types are the same, but the dimensions are swapped.
// CHECK-LABEL: @swapped_dims
// CHECK: "onnx.Reshape"
// CHECK: "onnx.Expand"
func.func @swapped_dims(%x: !matrix {barracuda.slots = "NC"}) -> (!matrix {barracuda.slots = "NC"}) {
  %n = barracuda.size %x axis=N : !scalar
  %c = barracuda.size %x axis=C : !scalar
  %reshaped = barracuda.reshape %x, %c, %n : !matrix
  %expanded = barracuda.expand %reshaped, %n, %c : !matrix
  return %expanded : !matrix
}
