// RUN: opt-tool %s | opt-tool --print-op-generic | opt-tool | filecheck %s

// CHECK:      func.func @"é f"(%x: tensor<2xf32>
// CHECK-SAME: floats = [-0.000000e+00 : f32, 0x4B800000 : f32, 0xff800000 : f32, 5.000000e-01 : f16]
// CHECK-SAME: packed = array<f32: 0x7f800000, 1.500000e+00>
// CHECK-SAME: "clé\0A" = {flag, bytes = "\FF", type = (i1) -> !onnx.Opt<tensor<?xui4>>}
// CHECK-SAME: ints = [-9223372036854775808 : i64, 2 : i64]
!pair = tensor<2xf32>
#ints = [-9223372036854775808, 2]
func.func @"é f"(%x: !pair {onnx.dim_params = ["0:max(a,b)"]}) attributes {
    floats = [-0.0 : f32, 16777216.0 : f32, 0xFF800000 : f32, 0.5 : f16],
    packed = array<f32: 0x7F800000, 1.5>,
    "cl\C3\A9\n" = {flag, bytes = "\FF", type = (i1) -> !onnx.Opt<tensor<?xui4>>},
    ints = #ints} {
  %y = "onnx.Custom"(%x) {function_name = "f", t = #onnx.weights<dense<1> : tensor<i8>>} : (!pair) -> !onnx.Unknown
  onnx.Return
}
