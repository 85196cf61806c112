// RUN: opt-tool %s --pass validate-nchw -o %t.mlir 2>&1 | filecheck %s --check-prefixes=CHECK,LAYERS
// RUN: opt-tool %s --pass 'validate-nchw{layers=false}' -o %t.mlir 2>&1 | filecheck %s --check-prefixes=CHECK,QUIET
// RUN: opt-tool %s --pass validate-nchw -o %t.mlir --report %t.json && filecheck %s --check-prefix=REPORT < %t.json
// RUN: opt-tool %s --pass 'validate-nchw{signature=false verify=false}' -o %t.mlir 2>&1 | filecheck %s --check-prefix=BODY

// BODY-NOT: {{listed twice|not used}}
// BODY:     warning: node 'drop'

// REPORT:      "node": "det"
// REPORT-NEXT: has no layer

// An unknown rank is reported only at the op that introduces it.
// CHECK:       warning: output 'y' is listed twice
// CHECK-NEXT:  warning: input 'spare' is not used
// CHECK-NEXT:  warning: node 'drop' (onnx.Squeeze): the rank of its result is unknown
// LAYERS-NOT:  node 'relu'
// LAYERS:      warning: node 'det' (onnx.Det): has no layer
// QUIET-NOT:   {{has no layer|heir}}
func.func @main_graph(%x: tensor<?x2x2xf32>, %spare: tensor<2xf32> {onnx.name = "spare"})
    -> (tensor<*xf32> {onnx.name = "y"}, tensor<*xf32> {onnx.name = "y"}) {
  %a = "onnx.Relu"(%x) : (tensor<?x2x2xf32>) -> tensor<?x2x2xf32> loc("relu")
  %b = "onnx.Det"(%a) : (tensor<?x2x2xf32>) -> tensor<?xf32> loc("det")
  %c = "onnx.Squeeze"(%b) : (tensor<?xf32>) -> tensor<*xf32> loc("drop")
  %y = "onnx.Neg"(%c) : (tensor<*xf32>) -> tensor<*xf32> loc("heir")
  onnx.Return %y, %y : tensor<*xf32>, tensor<*xf32>
}
