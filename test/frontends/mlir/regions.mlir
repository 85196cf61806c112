// RUN: opt-tool %s | opt-tool --print-op-generic | opt-tool | filecheck %s

// A region can use outer values, and the names that it defines are local to it.

// CHECK:      %r, %r_1 = "onnx.If"(%c) ({
// CHECK-NEXT:   %t = "onnx.Add"(%x, %x)
// CHECK-NEXT:   %u = "onnx.Add"(%t, %x)
// CHECK-NEXT:   %v = "onnx.Add"(%x, %u)
// CHECK-NEXT:   onnx.Yield %u, %v
// CHECK-NEXT: }, {
// CHECK-NEXT:   %t_1 = "onnx.LeakyRelu"(%x) <{alpha = 0x7f800000 : f32}>
// CHECK:      onnx.Return %r_1
// CHECK:      "onnx.EntryPoint"() <{func = @main_graph}>
module attributes {producer = "by hand"} {
  func.func @main_graph(%c: tensor<i1>, %x: tensor<?xf32> {onnx.dim_params = "0:n"},
                        %s: !onnx.Seq<tensor<*xf32>>) -> (tensor<?xf32> {onnx.name = "y"}) {
    %r:2 = "onnx.If"(%c) ({
      %t = "onnx.Add"(%x, %x) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      %u = "onnx.Add"(%t, %x) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      %v = "onnx.Add"(%x, %u) : (tensor<?xf32>, tensor<?xf32>) -> tensor<?xf32>
      onnx.Yield %u, %v : tensor<?xf32>, tensor<?xf32>
    }, {
      %t = "onnx.LeakyRelu"(%x) {alpha = 0x7F800000 : f32} : (tensor<?xf32>) -> tensor<?xf32>
      onnx.Yield %t, %x : tensor<?xf32>, tensor<?xf32>
    }) : (tensor<i1>) -> (tensor<?xf32>, tensor<?xf32>)
    onnx.Return %r#1 : tensor<?xf32>
  }
  "onnx.EntryPoint"() <{func = @main_graph}> : () -> ()
}
