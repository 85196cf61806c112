// RUN: opt-tool %s | opt-tool --print-op-generic | opt-tool | filecheck %s

// Node and tensor names round-trip with any characters. Source positions are not printed.

// CHECK:      func.func @main_graph(%x: tensor<2xf32> {onnx.name = "entrée \221\22"})
// CHECK-NEXT:   %a = "onnx.Relu"(%x) : (tensor<2xf32>) -> tensor<2xf32> loc("/層/Relu"("123"))
// CHECK-NEXT:   %a_1 = "onnx.Relu"(%a) : (tensor<2xf32>) -> tensor<2xf32> loc("é\0A\\"("%a"))
// CHECK-NEXT:   %a_1_2 = "onnx.Relu"(%a_1) : (tensor<2xf32>) -> tensor<2xf32> loc("legacy")
// CHECK-NEXT:   %b = "onnx.Relu"(%a_1_2) : (tensor<2xf32>) -> tensor<2xf32>{{$}}
// CHECK-NEXT:   %c = "onnx.Relu"(%b) : (tensor<2xf32>) -> tensor<2xf32> loc("aliased"("c"))
// CHECK-NEXT:   onnx.Return %c : tensor<2xf32>{{$}}
func.func @main_graph(%x: tensor<2xf32> {onnx.name = "entr\C3\A9e \"1\""}) -> tensor<2xf32> {
  %a = "onnx.Relu"(%x) : (tensor<2xf32>) -> tensor<2xf32> loc("/層/Relu"("123"))
  %a_1 = "onnx.Relu"(%a) : (tensor<2xf32>) -> tensor<2xf32> loc("é\n\\"("%a"))
  %a_1_2 = "onnx.Relu"(%a_1) {onnx_node_name = "legacy"} : (tensor<2xf32>) -> tensor<2xf32>
  %b = "onnx.Relu"(%a_1_2) : (tensor<2xf32>) -> tensor<2xf32> loc("model.py":3:4)
  %c = "onnx.Relu"(%b) : (tensor<2xf32>) -> tensor<2xf32> loc(#loc1)
  onnx.Return %c : tensor<2xf32>
}
#loc0 = loc("c")
#loc1 = loc("aliased"(#loc0))
