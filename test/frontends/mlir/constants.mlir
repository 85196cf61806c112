// RUN: opt-tool %s | opt-tool --print-op-generic | opt-tool | filecheck %s

// CHECK-LABEL: func.func @floats
// CHECK-NEXT: dense<[0.0, -0.0]> : tensor<2xf32>
// CHECK-NEXT: dense<[0xFF800000, 0x7FC00001, 16777216.0, 1.0e-05]> : tensor<4xf32>
// CHECK-NEXT: dense<0x7C00> : tensor<3xf16>
// CHECK-NEXT: dense<[1.0, 2.0]> : tensor<2xbf16>
// CHECK-NEXT: dense<[(1.0,-2.0), (0.5,0.0)]> : tensor<2xcomplex<f32>>
// CHECK-NEXT: dense<0.5> : tensor<10000x10000xf32>
func.func @floats() {
  %0 = onnx.Constant dense<[0.0, -0.0]> : tensor<2xf32>
  %1 = onnx.Constant dense<[0xFF800000, 0x7FC00001, 16777216.0, 1e-5]> : tensor<4xf32>
  %2 = onnx.Constant dense<[0x7C00, 0x7C00, 0x7C00]> : tensor<3xf16>
  %3 = onnx.Constant dense< "0x803F0040" > : tensor<2xbf16>
  %4 = onnx.Constant dense<[(1.0, -2.0), (0.5, 0.0)]> : tensor<2xcomplex<f32>>
  %5 = onnx.Constant dense<0.5> : tensor<10000x10000xf32>
  onnx.Return
}

// CHECK-LABEL: func.func @non_floats
// CHECK-NEXT: dense<[-9223372036854775808, 9223372036854775807]> : tensor<2xi64>
// CHECK-NEXT: dense<[-8, 7, -1]> : tensor<3xi4>
// CHECK-NEXT: dense<[true, false, true]> : tensor<3xi1>
// CHECK-NEXT: dense<["a>b", "é, [//]", "\FF"]> : tensor<3x!onnx.String>
// CHECK-NEXT: dense<"0x00"> : tensor<!onnx.String>
// CHECK-NEXT: dense<> : tensor<2x0xf32>
// CHECK-NEXT: dense<{{.}}[1, 2], [3, 4]]> : tensor<2x2xui8>
func.func @non_floats() {
  %0 = onnx.Constant dense<[-9223372036854775808, 9223372036854775807]> : tensor<2xi64>
  %1 = onnx.Constant dense<[-8, 7, 15]> : tensor<3xsi4>
  %2 = onnx.Constant dense<"0x05"> : tensor<3xi1>
  %3 = onnx.Constant dense<["a>b", "é, [//]", "\FF"]> : tensor<3x!onnx.String>
  %4 = onnx.Constant dense<"0x00"> : tensor<!onnx.String>
  %5 = onnx.Constant dense<[[], []]> : tensor<2x0xf32>
  %6 = onnx.Constant dense<[[1, 2],  // a comment > in the middle
                            [3, 4]]> : tensor<2x2xui8>
  onnx.Return
}

// CHECK-LABEL: func.func @onnx_mlir_syntax
// CHECK-NEXT: onnx.Constant dense<7> : tensor<i64>
// CHECK-NEXT: onnx.Constant dense<[1.5, 2.0]> : tensor<2xf32>
// CHECK-NEXT: onnx.Constant dense<["a", "b"]> : tensor<2x!onnx.String>
// CHECK-NEXT: onnx.Constant {value = dense<[1, 2]> : tensor<2xi64>} : tensor<*xi64>
// CHECK-NEXT: "onnx.ConstantOfShape"(%3) <{value = dense<1> : tensor<1xi32>}>
// CHECK-NEXT: "onnx.Cast"(%4) <{to = 10 : si64}>
func.func @onnx_mlir_syntax() -> tensor<*xf16> {
  %0 = onnx.Constant {value_int = 7 : si64} : tensor<i64>
  %1 = "onnx.Constant"() {value_floats = [1.5 : f32, 2.0 : f32]} : () -> tensor<2xf32>
  %2 = onnx.Constant {value_strings = ["a", "b"]} : tensor<2x!onnx.String>
  %3 = onnx.Constant {value_ints = [1, 2]} : tensor<*xi64>
  %4 = onnx.ConstantOfShape(%3) {value = dense<1> : tensor<1xi32>} : (tensor<*xi64>) -> tensor<*xi32>
  %5 = "onnx.Cast"(%4) {to = f16} : (tensor<*xi32>) -> tensor<1x2xf16>
  return %5 : tensor<1x2xf16>
}
