// REQUIRES: mlir-opt
// RUN: opt-tool %s --print-op-generic | %mlir-opt --allow-unregistered-dialect --mlir-print-debuginfo \
// RUN:   | opt-tool | filecheck %s
// RUN: opt-tool %s --print-op-generic --elide-weights | %mlir-opt --allow-unregistered-dialect
// RUN: opt-tool %s --print-op-generic -o %t.mlir
// RUN: %mlir-opt --allow-unregistered-dialect %t.mlir --mlir-print-debuginfo -o %t.again.mlir
// RUN: opt-tool %t.again.mlir | filecheck %s

// Upstream MLIR accepts the generic form, and its output parses as the same model.

// CHECK:      func.func @main_graph({{.*}} {onnx.name = "entrée"})
// CHECK-NEXT:   dense<[0xFF800000, -0.0, 16777216.0, 1.0e-05]> : tensor<4xf32>
// CHECK-NEXT:   dense<[-8, 7]> : tensor<2xi4>
// CHECK-NEXT:   dense<["é", "b"]> : tensor<2x!onnx.String>
// CHECK-NEXT:   dense<"0x0102030405{{.*}}0405"> : tensor<65xi8>
// CHECK-NEXT:   barracuda.transpose {{.*}} loc("層"("out"))
func.func @main_graph(%x: tensor<1x1x1x1x1x1x2x3xf32> {onnx.name = "entrée"}) -> tensor<1x1x1x1x1x1x3x2xf32> {
  %0 = onnx.Constant dense<[0xFF800000, -0.0, 16777216.0, 1.0e-05]> : tensor<4xf32>
  %1 = onnx.Constant dense<[-8, 7]> : tensor<2xi4>
  %2 = onnx.Constant dense<["é", "b"]> : tensor<2x!onnx.String>
  %3 = onnx.Constant dense<"0x0102030405010203040501020304050102030405010203040501020304050102030405010203040501020304050102030405010203040501020304050102030405"> : tensor<65xi8>
  %4 = barracuda.transpose %x perm=SRNTDHCW : tensor<1x1x1x1x1x1x3x2xf32> loc("層"("out"))
  onnx.Return %4 : tensor<1x1x1x1x1x1x3x2xf32>
}
